"""Messenger, on its default settings."""

import os
import time
from functools import cache

from benchmarks.workload import JOB, Order, Tally, handled, run_command
from messenger import Bus, Context, Unrecoverable, handler

_retried = Tally("retried", len(range(0, JOB.count, 10)))


async def handle_async(order: Order) -> None:
    handled(order)


def handle_blocking(order: Order) -> None:
    handled(order)


async def fail_a_tenth(order: Order, context: Context) -> None:
    if context.attempt > 1:
        _retried.tick(order.order_id // 10)
        return
    handled(order)
    if order.order_id % 10 == 0:
        raise ValueError("The bank did not answer.")


async def park(order: Order) -> None:
    handled(order)
    raise Unrecoverable("There is no such card.")


def take_half_a_second(order: Order) -> None:
    started = time.monotonic()
    time.sleep(0.5)
    with JOB.file("jobs").open("a") as jobs:
        jobs.write(f"{order.order_id} {os.getpid()} {started} {time.monotonic()}\n")


_HANDLERS = {
    "async": handle_async,
    "blocking": handle_blocking,
    "failing": fail_a_tenth,
    "parking": park,
    "slow": take_half_a_second,
}
handle = handler(_HANDLERS[JOB.handler])


async def pass_on(envelope, call_next):
    return await call_next(envelope)


def work(*arguments: str) -> None:
    run_command("messenger", "consume", "--quiet", *arguments)


@cache
def bus() -> Bus:
    return Bus.from_yaml()


def send(order: Order) -> None:
    bus().dispatch(order)


def send_many(orders) -> None:
    bus().dispatch_many(orders)


async def connect() -> None:
    bus().check()


async def asend(order: Order) -> None:
    await bus().adispatch(order)


async def disconnect() -> None:
    await bus().aclose()
