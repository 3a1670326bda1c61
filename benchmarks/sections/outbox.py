"""The relay's rate beside `dispatch_many`, its latency and its idle CPU. About two minutes."""

import random
import time
from collections.abc import Iterator
from statistics import median
from threading import Thread

import psycopg
from sqlalchemy import Engine, create_engine, make_url
from yarl import URL

from benchmarks import servers
from benchmarks.bench import Bench, Cell, Figures
from benchmarks.job import TITLES, Job
from benchmarks.report import p99, spread, table
from benchmarks.trial import Trial, require
from messenger import Bus, Message, handler
from messenger.worker.chores import Chores

TARGET = 0.5


def run(bench: Bench) -> Iterator[str]:
    moving = [Cell("rate", Job(to, bench.scaled(2)), _measure_rate) for to in ("rabbitmq", "redis")]
    waiting = Cell("latency", Job("rabbitmq", bench.scaled(0.003, least=5)), _measure_latency)
    bench.measure(moving)
    bench.measure([waiting], rounds=1)
    yield table(
        ["From PostgreSQL, messages a second", "Relay", "dispatch_many", "Ratio", "Target"],
        (_rate_row(cell) for cell in moving if cell.rounds),
    )
    yield table(
        ["An idle outbox on PostgreSQL", "Figure"],
        (
            [name, spread(waiting.values(name))]
            for figures in waiting.rounds[:1]
            for name in figures
        ),
    )


def _rate_row(cell: Cell) -> list[str]:
    relay, direct = cell.values("relay"), cell.values("direct")
    ratio = median(relay) / median(direct)
    verdict = f"{TARGET:g}x, {'met' if ratio >= TARGET else '**missed**'}"
    return [
        f"To {TITLES[cell.job.backend]}",
        spread(relay),
        spread(direct),
        f"{ratio:.2f}x",
        verdict,
    ]


def _measure_rate(trial: Trial) -> Figures:
    return _in_own_schema(trial, "rates")


def _measure_latency(trial: Trial) -> Figures:
    return _in_own_schema(trial, "latency")


def _in_own_schema(trial: Trial, function: str) -> Figures:
    with psycopg.connect(Job("postgres", 0).url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {trial.job.name}")
        try:
            return trial.call(f"sections.outbox:{function}")
        finally:
            connection.execute(f"DROP SCHEMA {trial.job.name} CASCADE")


# The rest runs in the measured process.


class Order(Message):
    order_id: int
    note: str = "x" * 75


handled_at: dict[int, float] = {}


@handler
async def note_time(message: Order) -> None:
    handled_at[message.order_id] = time.monotonic()


def rates() -> Figures:
    job = Job.from_environment()
    bus, engine = set_up(job)
    orders = [Order(order_id=n) for n in range(job.count)]
    warm_up = orders[: job.count // 10]
    bus.dispatch_many(warm_up)
    started = time.monotonic()
    bus.dispatch_many(orders)
    direct = job.count / (time.monotonic() - started)
    with engine.begin() as connection:
        bus.dispatch_many(orders, transaction=connection)
    started = time.monotonic()
    require(bus.relay() == job.count, "The relay left some behind.")
    relay = job.count / (time.monotonic() - started)
    expected = 2 * job.count + len(warm_up)
    require(servers.COUNTERS[job.backend](job) == expected, "The broker does not hold them all.")
    return {"relay": relay, "direct": direct}


def latency() -> Figures:
    """The pauses are long enough for the relay to be polling at its slowest."""
    job, generator, committed_at = Job.from_environment(), random.Random(1), {}
    bus, engine = set_up(job)

    chores = Chores()
    chores.start({"relay": bus.application.relay()})
    time.sleep(2)
    cpu, seconds = time.process_time(), job.count / 3
    time.sleep(seconds)
    idle = (time.process_time() - cpu) / seconds
    chores.stop()
    chores.join()

    worker = Thread(target=lambda: bus.consume(limit=job.count, time_limit=30 + 2 * job.count))
    worker.start()
    for number in range(job.count):
        time.sleep(generator.uniform(1.5, 1.6))
        with engine.begin() as connection:
            bus.dispatch(Order(order_id=number), transaction=connection)
            committed_at[number] = time.monotonic()
    worker.join()
    waits = [(handled_at[number] - at) * 1000 for number, at in committed_at.items()]
    return {
        "Commit to handler, median ms": median(waits),
        "Commit to handler, 99th ms": p99(waits),
        "The relay's CPU, % of a core": idle * 100,
    }


def set_up(job: Job) -> tuple[Bus, Engine]:
    dsn = str(URL(Job("postgres", 0).url).update_query(options=f"-csearch_path={job.name}"))
    transports = {"orders": job.transport()}
    bus = Bus(
        [note_time], name=job.name, transports=transports, routing={"*": "orders"}, outbox=dsn
    )
    bus.setup()
    return bus, create_engine(make_url(dsn).set(drivername="postgresql+psycopg"))
