"""PgQueuer on asyncpg, with its durable tables in a schema of the trial's own."""

import os
from itertools import islice

import asyncpg
import uvloop
from pgqueuer import Job, Queries, QueueManager

from benchmarks.workload import JOB, Order, handled

os.environ |= {"PGQUEUER_SCHEMA": JOB.name, "PGQUEUER_CHANNEL": JOB.name}

_queries: Queries


async def handle(job: Job) -> None:
    handled(Order.model_validate_json(job.payload))


def work() -> None:
    async def run() -> None:
        await connect()
        manager = QueueManager(_queries)
        manager.entrypoint("handle")(handle)
        await manager.run(batch_size=JOB.knob("batch", 500))

    uvloop.run(run())


async def connect() -> None:
    global _queries
    _queries = Queries.from_asyncpg_connection(await asyncpg.connect(JOB.url))
    if not await _queries.schema_is_installed():
        await _queries.install()


async def asend(order: Order) -> None:
    await _queries.enqueue("handle", order.model_dump_json().encode())


async def disconnect() -> None:
    """The connection ends with the process."""


def send_many(orders) -> None:
    async def run() -> None:
        await connect()
        while batch := [order.model_dump_json().encode() for order in islice(orders, 1000)]:
            await _queries.enqueue(["handle"] * len(batch), batch, [0] * len(batch))

    uvloop.run(run())
