"""The messages and handlers of the projects that the tests run as real processes."""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
import threading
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


class Fatal(Message, name="fatal"):
    number: int
    after: float = 0


class Long(Message, name="long"):
    """Takes `seconds` in the given way, and notes its end as the negative of its number."""

    number: int = 1
    seconds: float


class LongSleep(Long, name="long_sleep"): ...


class LongSpin(Long, name="long_spin"): ...


class LongBlock(Long, name="long_block"): ...


class LongAwait(Long, name="long_await"): ...


class Hang(Message, name="hang"):
    """Keeps writing until it is stopped, on its first attempts."""

    number: int = 0
    times: int = 1


class Stubborn(Hang, name="stubborn"): ...


class Trick(Message, name="trick"):
    kind: str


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


def _note_death(job: Fatal, error, context: Context):
    Path(os.environ["JOBS_FOLDER"], f"on_failure{job.number}").write_text(type(error).__name__)


@handler(on_failure=_note_death)
def run_fatal(job: Fatal, context: Context):
    _note(job.number, context)
    time.sleep(job.after)
    os.kill(os.getpid(), signal.SIGKILL)


@handler
def run_long(job: LongSleep | LongSpin, context: Context):
    _note(job.number, context)
    end = time.monotonic() + job.seconds
    time.sleep(job.seconds if isinstance(job, LongSleep) else 0)
    while time.monotonic() < end:
        pass
    _note(-job.number, context)


@handler
async def run_long_async(job: LongBlock | LongAwait, context: Context):
    _note(job.number, context)
    time.sleep(job.seconds if isinstance(job, LongBlock) else 0)
    await asyncio.sleep(job.seconds if isinstance(job, LongAwait) else 0)
    _note(-job.number, context)


@handler(timeout=0.5)
def run_hang(job: Hang, context: Context):
    if isinstance(job, Stubborn):
        return
    _note(job.number, context)
    ours, _silent = socket.socketpair()
    ours.settimeout(0.05)
    while context.attempt <= job.times:
        try:
            ours.recv(1)
        except TimeoutError:
            _note(job.number, context)


@handler(timeout=0.2)
async def run_stubborn(job: Stubborn, context: Context):
    _note(job.number, context)
    while context.attempt <= job.times:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            continue


@handler
def run_trick(job: Trick, context: Context):
    if job.kind == "thread":
        threading.Thread(target=time.sleep, args=[600], daemon=False).start()
    elif job.kind == "terminate":
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
    else:
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    _note(0, context)
