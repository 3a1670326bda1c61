"""The messages and handlers of the projects that the tests run as real processes."""

import asyncio
import json
import os
import time
from pathlib import Path

from messenger import Context, Message, handler


class Job(Message, name="job"):
    number: int = 0
    fail_times: int = 0
    wait_for_gate: bool = False
    text: str = ""


class AsyncJob(Message, name="async_job"):
    number: int = 0
    block_until_gate: bool = False


def _note(number, context):
    run = {"number": number, "id": context.id, "attempt": context.attempt}
    with Path(os.environ["JOBS_FOLDER"], "runs.jsonl").open("a") as file:
        file.write(json.dumps({**run, "time": time.time(), "pid": os.getpid()}) + "\n")


def _wait_for_gate():
    while not Path(os.environ["JOBS_FOLDER"], "gate").exists():
        time.sleep(0.01)


@handler
def run_job(job: Job, context: Context):
    _note(job.number, context)
    if job.wait_for_gate:
        _wait_for_gate()
    if context.attempt <= job.fail_times:
        raise ValueError(f"job {job.number} failed{job.text}")


@handler
async def run_async_job(job: AsyncJob, context: Context):
    _note(job.number, context)
    await asyncio.sleep(0)
    if job.block_until_gate:
        _wait_for_gate()
