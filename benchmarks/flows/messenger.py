"""Messenger's batch and chain, on its default settings."""

import json
from functools import cache

from benchmarks.flows import orders_by
from benchmarks.workload import JOB, Stopwatch, orders, run_command
from messenger import Batch, Bus, Chain, Message, handler


class Touch(Message):
    name: str


@handler
async def touch(message: Touch) -> None:
    JOB.file(message.name).touch()


def work() -> None:
    settings = json.loads(JOB.file("messenger.yaml").read_text())
    settings["handlers"].append(__name__)
    JOB.file("worker.yaml").write_text(json.dumps(settings))
    run_command("messenger", "consume", "--quiet", "--config", JOB.file("worker.yaml"))


@cache
def bus() -> Bus:
    return Bus.from_yaml()


def ping(name: str) -> None:
    bus().dispatch(Touch(name=name))


def batch(callback: str | None = None) -> None:
    bus().dispatch(Batch(orders(), then=Touch(name=callback) if callback else None))


def timed_batch() -> float:
    bus().check()
    stopwatch = Stopwatch()
    batch()
    return stopwatch.figures(JOB.count)["rate"]


def chains(links: int) -> None:
    bus().dispatch_many(map(Chain, orders_by(links)))
