"""Messenger, on its default settings. Run as a script, it publishes and prints its rate."""

import asyncio
import sys
import time

import workload
from messenger import Bus, handler


class BlockingOrder(workload.Order):
    pass


class AsyncOrder(workload.Order):
    pass


@handler
def handle_blocking(order: BlockingOrder) -> None:
    workload.count_one()


@handler
async def handle_async(order: AsyncOrder) -> None:
    workload.count_one()


async def from_tasks(bus: Bus, messages) -> None:
    async def publisher() -> None:
        for message in messages:
            await bus.adispatch(message)

    await asyncio.gather(*(publisher() for _ in range(90)))


def publish(how: str, handler_kind: str = "async") -> None:
    model = AsyncOrder if handler_kind == "async" else BlockingOrder
    with Bus.from_yaml("messenger.yaml") as bus:
        messages = workload.orders(workload.COUNT, model)
        bus.dispatch(next(messages))  # Connects.
        started = time.perf_counter()
        if how == "singly":
            for message in messages:
                bus.dispatch(message)
        elif how == "tasks":
            asyncio.run(from_tasks(bus, messages))
        else:
            bus.dispatch_many(messages)
        print((workload.COUNT - 1) / (time.perf_counter() - started))


if __name__ == "__main__":
    publish(*sys.argv[1:])
