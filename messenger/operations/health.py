"""Whether a worker is really consuming, and if not, why."""

from enum import StrEnum
from typing import NamedTuple

from messenger.worker.worker import Worker


class State(StrEnum):
    CONSUMING = "consuming"
    STARTING = "starting"
    DISCONNECTED = "disconnected"
    PAUSED = "paused"
    STOPPING = "stopping"
    SILENT = "silent"
    """A supervisor's child that has stopped reporting."""


class Vitals(NamedTuple):
    state: State
    slots: int = 0
    busy: int = 0


def vitals_of(worker: Worker) -> Vitals:
    return Vitals(_state_of(worker), worker.limits.concurrency, worker.busy)


def _state_of(worker: Worker) -> State:
    if worker.limits.reason:
        return State.STOPPING
    if not worker.has_started or any(feed.is_paused is None for feed in worker.feeds):
        return State.STARTING
    if not (working := [feed for feed in worker.feeds if not feed.is_paused]):
        return State.PAUSED
    return State.CONSUMING if all(feed.is_in_touch for feed in working) else State.DISCONNECTED
