"""How late delays and retries are on RabbitMQ, in milliseconds."""

import asyncio
import logging
import random
from secrets import token_hex
from statistics import median, quantiles
from time import time

import workload
from cleanup import delete_everything
from messenger import Bus, Context, Message, handler


class Delayed(Message):
    due: float


class FailsOnce(Message):
    pass


lateness: list[float] = []
failed_at: dict[str, float] = {}


@handler
async def note_lateness(message: Delayed) -> None:
    lateness.append(time() - message.due)


@handler
async def fail_once(message: FailsOnce, context: Context) -> None:
    if context.attempt == 1:
        failed_at[context.id] = time()
        raise ValueError
    lateness.append(time() - failed_at[context.id])


async def quiet(bus: Bus) -> None:
    """Any number of milliseconds, so that the delays take as many stops as delays ever do."""
    count, generator = 300, random.Random(1)
    worker = asyncio.create_task(bus.aconsume(limit=count, time_limit=120))
    for _ in range(count):
        delay = generator.randint(100, 5000) / 1000
        await bus.adispatch(Delayed(due=time() + delay), delay=delay)
        await asyncio.sleep(0.05)
    await worker
    report(f"{count} delays of 0.1 to 5 s, 20 a second", due_after=0)


async def burst(bus: Bus, delay: float, jitter: float) -> None:
    count = 5000
    await bus.adispatch_many(FailsOnce() for _ in range(count))
    await bus.aconsume(limit=2 * count, time_limit=120)
    report(f"{count:,} retries at once, {delay} s with jitter {jitter}", delay * (1 + jitter))


def report(case: str, due_after: float) -> None:
    late = [(seconds - due_after) * 1000 for seconds in lateness]
    figures = (min(late), median(late), quantiles(late, n=100, method="inclusive")[98], max(late))
    print(f"| {case} | {' | '.join(f'{figure:.0f}' for figure in figures)} |")
    lateness.clear()


def make_bus(name: str, **retry: float) -> Bus:
    transports = {"orders": {"dsn": workload.URL, "retry_strategy": retry}}
    handlers = [note_lateness, fail_once]
    return Bus(handlers, name=name, transports=transports, routing={"*": "orders"})


async def main() -> None:
    name = f"bench{token_hex(4)}"
    logging.disable(logging.WARNING)
    print("| Past the window, ms | Least | Median | 99th | Most |\n|---|--:|--:|--:|--:|")
    try:
        async with make_bus(name) as bus:
            await bus.asetup()
            await quiet(bus)
        for delay, jitter in ((1, 0.1), (3, 0.1), (1.5, 0)):
            async with make_bus(name, delay=delay, jitter=jitter) as bus:
                await burst(bus, delay, jitter)
    finally:
        delete_everything(name)


if __name__ == "__main__":
    asyncio.run(main())
