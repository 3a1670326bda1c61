"""The ways to publish the orders, written once for all systems. They run in a measured process."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

import uvloop

from benchmarks.workload import JOB, Order, Stopwatch, orders

TASKS = 90

system = import_module(f"benchmarks.systems.{JOB.system}")


def singly() -> dict[str, float]:
    return _timed(_send_each)


def many() -> dict[str, float]:
    return _timed(system.send_many)


def threads() -> dict[str, float]:
    """How a system with no bulk call overlaps its round trips."""
    count = JOB.knob("senders", 32 if JOB.backend == "rabbitmq" else 8)
    with ThreadPoolExecutor(count) as pool:
        return _timed(lambda batch: list(pool.map(_send_each, [iter(batch)] * count)))


def tasks() -> dict[str, float]:
    with _connected_loop() as loop:
        return _timed(lambda batch: loop.run(_asend_each(batch, TASKS)))


def fill() -> None:
    """Untimed, so by whatever is quickest."""
    if hasattr(system, "send_many"):
        system.send_many(orders())
    else:
        with _connected_loop() as loop:
            loop.run(_asend_each(orders(), TASKS))


def trickle() -> None:
    if hasattr(system, "send"):
        _send_each(_paced())
    else:
        with _connected_loop() as loop:
            loop.run(_asend_each(_paced(), 1))


def write_lines() -> None:
    with JOB.file("orders.jsonl").open("w") as file:
        file.writelines(f"{order.model_dump_json()}\n" for order in orders())


def _timed(send: Callable[[list[Order]], object]) -> dict[str, float]:
    """The first tenth opens the connections and warms the code."""
    everything, warm_up = list(orders()), JOB.count // 10
    send(everything[:warm_up])
    stopwatch = Stopwatch()
    send(everything[warm_up:])
    return stopwatch.figures(JOB.count - warm_up)


def _paced() -> Iterator[Order]:
    """Uneven gaps, so that the orders fall at every point of a polling worker's cycle."""
    gaps = random.Random(1)
    for order in orders():
        yield order
        while not JOB.file("started").exists():
            JOB.file("sent").touch()
            time.sleep(0.01)
        time.sleep(gaps.uniform(0.005, 0.015))


def _send_each(batch: Iterable[Order]) -> None:
    for order in batch:
        system.send(order)


async def _asend_each(batch: Iterable[Order], task_count: int) -> None:
    shared = iter(batch)

    async def publisher() -> None:
        for order in shared:
            await system.asend(order)

    await asyncio.gather(*(publisher() for _ in range(task_count)))


@contextmanager
def _connected_loop() -> Iterator[asyncio.Runner]:
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        loop.run(system.connect())
        try:
            yield loop
        finally:
            loop.run(system.disconnect())
