"""Handlers behind job middleware, for projects that run as real processes."""

import json
import multiprocessing
import os
import time
from contextlib import contextmanager
from pathlib import Path

from messenger import Context, Message, handler
from messenger.middleware import Idempotent, RateLimited, ThrottlesExceptions, WithoutOverlapping

STORES = ["redis", "sqlite", "postgres", "mysql"]
BREAKER_WINDOW = 2.0


class Task(Message):
    """Notes its start as its number, and its end as the negative."""

    number: int = 1
    key: str = "a"
    seconds: float = 0
    waits_for_gate: bool = False


class Plain(Task, name="plain"): ...


class Report(Task, name="report"): ...


class Charge(Task, name="charge"): ...


class Shipment(Task, name="shipment"): ...


class Call(Task, name="call"): ...


def _folder():
    return Path(os.environ["JOBS_FOLDER"])


def _note(number, task, context):
    run = {"time": time.time(), "number": number, "key": task.key, "pid": os.getpid()}
    with (_folder() / "runs.jsonl").open("a") as file:
        file.write(json.dumps({**run, "id": context.id, "attempt": context.attempt}) + "\n")


def _work(task, context):
    _note(task.number, task, context)
    time.sleep(task.seconds)
    while task.waits_for_gate and not (_folder() / "gate").exists():
        time.sleep(0.01)
    _note(-task.number, task, context)


@handler
def do_plain(task: Plain, context: Context):
    _work(task, context)


@handler(middleware=[WithoutOverlapping("report:{key}")])
def write_report(task: Report, context: Context):
    _work(task, context)


@handler(middleware=[Idempotent("{key}")])
def charge(task: Charge, context: Context):
    _work(task, context)


@handler(middleware=[RateLimited("carrier")])
async def ship(task: Shipment, context: Context):
    _note(task.number, task, context)


@handler(middleware=[ThrottlesExceptions(3, BREAKER_WINDOW)])
async def call_partner(task: Call, context: Context):
    _note(task.number, task, context)
    if not (_folder() / "gate").exists():
        raise ConnectionError("The partner is down.")
    _note(-task.number, task, context)


def configure(project, dsn, limit=5, per="200ms", options=None, **settings):
    """A project on these handlers, whose leases are short and which retries nothing."""
    defaults = {
        "handlers": [__name__],
        "rate_limits": {"carrier": {"limit": limit, "per": per}},
        "retry": {"max_retries": 0},
    }
    return project.configure(dsn, {"lease": "2s", **(options or {})}, **defaults | settings)


def start_workers(project, count, *arguments):
    workers = [project.start_worker(*arguments) for _ in range(count)]
    return [worker.ready() for worker in workers]


def most_in_a_window(times, seconds):
    times, first, most = sorted(times), 0, 0
    for last, moment in enumerate(times):
        while moment - times[first] >= seconds:
            first += 1
        most = max(most, last - first + 1)
    return most


@contextmanager
def forked(function, count=1):
    """Children that call `function(index)`. On leaving, the list holds what they returned."""
    context = multiprocessing.get_context("fork")
    answers, barrier, results = context.SimpleQueue(), context.Barrier(count), []

    def run(index):
        barrier.wait()
        answers.put(function(index))

    children = [context.Process(target=run, args=[index]) for index in range(count)]
    for child in children:
        child.start()
    try:
        yield children, results
        for child in children:
            child.join(60)
        assert {child.exitcode for child in children} <= {0, -9}
        while not answers.empty():
            results.append(answers.get())
    finally:
        for child in children:
            child.kill()
            child.join()


def race(function, count=3):
    """What each of several processes gets from calling `function(index)` at the same moment."""
    with forked(function, count) as (_, results):
        pass
    assert len(results) == count
    return results
