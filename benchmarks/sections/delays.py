"""How late delays and retries are on RabbitMQ. About 45 seconds."""

import asyncio
import logging
import random
from collections.abc import Iterator
from functools import partial
from statistics import median
from time import time

from benchmarks.bench import Bench, Cell, Figures
from benchmarks.job import Job
from benchmarks.report import p99, spread, table
from benchmarks.trial import Trial, require
from messenger import Bus, Context, Message, handler

STATISTICS = {"Least": min, "Median": median, "99th": p99, "Most": max}


def run(bench: Bench) -> Iterator[str]:
    few, many = Job("rabbitmq", bench.scaled(0.03)), Job("rabbitmq", bench.scaled(0.5))
    label = f"{few.count} delays of 0.1 to 5 s, 20 a second"
    cells = {label: Cell("quiet", few, partial(lateness, ["quiet"]))}
    for delay, jitter in ((1, 0.1), (3, 0.1), (1.5, 0)):
        label = f"{many.count:,} retries at once, {delay} s with jitter {jitter}"
        cells[label] = Cell(f"burst-{delay}s", many, partial(lateness, ["burst", delay, jitter]))
    bench.measure(cells.values(), rounds=1)
    yield table(
        ["Past the window, ms", *STATISTICS],
        (
            [label, *(spread(cell.values(name)) for name in STATISTICS)]
            for label, cell in cells.items()
            if cell.rounds
        ),
    )


def lateness(scenario: list, trial: Trial) -> Figures:
    function, *arguments = scenario
    late = [seconds * 1000 for seconds in trial.call(f"sections.delays:{function}", *arguments)]
    require(len(late) == trial.job.count, f"{len(late)} of {trial.job.count} messages came back.")
    return {name: statistic(late) for name, statistic in STATISTICS.items()}


# The rest runs in the measured process.


class Delayed(Message):
    due: float


class FailsOnce(Message):
    pass


waits: dict[str, float] = {}
failed_at: dict[str, float] = {}


@handler
async def note_lateness(message: Delayed, context: Context) -> None:
    waits[context.id] = time() - message.due


@handler
async def fail_once(message: FailsOnce, context: Context) -> None:
    if context.attempt == 1:
        failed_at[context.id] = time()
        raise ValueError
    waits[context.id] = time() - failed_at[context.id]


def quiet() -> list[float]:
    """Any number of milliseconds, so that the delays take as many stops as delays ever do."""
    job, generator = Job.from_environment(), random.Random(1)

    async def send_and_consume(bus: Bus) -> None:
        worker = asyncio.create_task(bus.aconsume(limit=job.count, time_limit=50 + job.count / 20))
        for _ in range(job.count):
            delay = generator.randint(100, 5000) / 1000
            await bus.adispatch(Delayed(due=time() + delay), delay=delay)
            await asyncio.sleep(0.05)
        await worker

    with set_up_bus(job) as bus:
        asyncio.run(send_and_consume(bus))
    return list(waits.values())


def burst(delay: float, jitter: float) -> list[float]:
    job = Job.from_environment()
    with set_up_bus(job, delay=delay, jitter=jitter) as bus:
        bus.dispatch_many(FailsOnce() for _ in range(job.count))
        bus.consume(limit=2 * job.count)
    return [wait - delay * (1 + jitter) for wait in waits.values()]


def set_up_bus(job: Job, **retry: float) -> Bus:
    logging.disable(logging.WARNING)
    transports = {"orders": job.transport() | {"retry_strategy": retry}}
    handlers = [note_lateness, fail_once]
    bus = Bus(handlers, name=job.name, transports=transports, routing={"*": "orders"})
    bus.setup()
    return bus
