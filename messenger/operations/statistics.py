"""What workers report to the store: who is alive, and what they did lately. Every call blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import ceil
from typing import NamedTuple

from pydantic import TypeAdapter

from messenger.shared.storage import Storage
from messenger.store import Change

REPORT_INTERVAL = 2.0

_WORKERS = "{statistics}/workers_v1/"
_HISTORY = "{statistics}history:v1"
_PRESUMED_DEAD_AFTER = 5 * REPORT_INTERVAL
_MOST_WORKERS = 2000


class _Scale(NamedTuple):
    step: int
    span: int

    def key(self, index: int) -> str:
        return f"{_HISTORY}:{self.step}:{index * self.step}"


_FINE, _COARSE = _Scale(10, 3600), _Scale(300, 86400)


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    started_at: datetime
    transports: tuple[str, ...]
    concurrency: int
    busy: int
    """How many of its slots are taken."""
    memory: int
    """Resident bytes."""
    paused: tuple[str, ...]
    """Those of its transports that it has paused."""


@dataclass
class Durations:
    """In seconds."""

    count: int = 0
    total: float = 0
    longest: float = 0

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None

    def add(self, other: Durations) -> None:
        self.count += other.count
        self.total += other.total
        self.longest = max(self.longest, other.longest)


@dataclass
class Activity:
    """What the workers did with one transport's messages."""

    outcomes: dict[str, int] = field(default_factory=dict)
    """Deliveries by outcome: handled, discarded, released, retry, failed. An absent one is 0."""
    wait: Durations = field(default_factory=Durations)
    run: Durations = field(default_factory=Durations)

    def add(self, other: Activity) -> None:
        for outcome, count in other.outcomes.items():
            self.outcomes[outcome] = self.outcomes.get(outcome, 0) + count
        self.wait.add(other.wait)
        self.run.add(other.run)


@dataclass(frozen=True)
class Period:
    start: datetime
    seconds: int
    transports: dict[str, Activity]
    """One that was idle is absent."""

    @property
    def total(self) -> Activity:
        total = Activity()
        for activity in self.transports.values():
            total.add(activity)
        return total


_STATUS = TypeAdapter(WorkerStatus)
_ACTIVITIES = TypeAdapter(dict[str, Activity])


class Statistics:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def workers(self) -> list[WorkerStatus]:
        """The live ones, oldest first."""
        found = self._storage.require("Listing workers").scan(_WORKERS, _MOST_WORKERS)
        workers = map(_STATUS.validate_json, found.values())
        return sorted(workers, key=lambda worker: (worker.started_at, worker.id))

    def history(self, seconds: float = _FINE.span) -> list[Period]:
        """The last `seconds`, up to a day, oldest first. The last period is still filling."""
        store = self._storage.require("The history")
        scale = _FINE if seconds <= _FINE.span else _COARSE
        last = int(self._storage.now() // scale.step)
        indexes = range(last - ceil(min(seconds, scale.span) / scale.step) + 1, last + 1)
        return [
            Period(datetime.fromtimestamp(index * scale.step, UTC), scale.step, _decode(held))
            for index, held in zip(indexes, store.get([*map(scale.key, indexes)]), strict=True)
        ]

    def record(self, activities: Mapping[str, Activity]) -> None:
        """Add to the present period."""
        now = self._storage.now()
        lifetimes = {s.key(int(now // s.step)): s.span + s.step for s in (_FINE, _COARSE)}

        def attempt() -> tuple[list[Change], None]:
            changes, keys = [], list(lifetimes)
            for key, held in zip(keys, self._storage.store.get(keys), strict=True):
                sums = _decode(held)
                for transport, activity in activities.items():
                    sums.setdefault(transport, Activity()).add(activity)
                changes.append(Change(key, held, _ACTIVITIES.dump_json(sums), lifetimes[key]))
            return changes, None

        self._storage.transact(_HISTORY, attempt)

    def announce(self, id: str, status: WorkerStatus | None) -> None:
        """None says that the worker has gone."""
        key, value = _WORKERS + id, _STATUS.dump_json(status) if status else None

        def attempt() -> tuple[list[Change], None]:
            [held] = self._storage.store.get([key])
            return [Change(key, held, value, _PRESUMED_DEAD_AFTER)], None

        self._storage.transact(key, attempt)


def _decode(held: bytes | None) -> dict[str, Activity]:
    return {} if held is None else _ACTIVITIES.validate_json(held)
