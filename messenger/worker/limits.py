"""A worker's options, and the conditions on which it stops by itself."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Any, TypedDict

lazy import psutil

from messenger.errors import ConfigurationError
from messenger.units import parse_size, to_seconds
from messenger.worker.chores import Supplier
from messenger.worker.feed import Feed
from messenger.worker.outcome import Kind, Outcome

DEFAULT_CONCURRENCY = 10
DEFAULT_GRACE = 25.0
_MOST_CONCURRENCY = 10_000

# `stop_when_empty` sees its own retries through, unless they are further off than this.
_RETRY_HORIZON = 10.0
# By this long after it was due, a retry that has not come back went to another worker.
_RETRY_LATENESS = 2.0


class WorkerOptions(TypedDict, total=False):
    concurrency: int
    """How many messages are handled at once. With 1, a queue's order is kept."""
    queues: Sequence[str] | None
    """Only these of the transports' queues, in this order of priority."""
    limit: int | None
    """Stop after this many deliveries."""
    time_limit: float | timedelta | None
    memory_limit: int | str | None
    """Stop once the process holds this many bytes, or a size such as "128M"."""
    failure_limit: int | None
    """Stop after this many failed attempts."""
    stop_when_empty: bool
    grace: float | timedelta
    """How long running handlers get to finish, after a signal or `stop()`."""


@dataclass(frozen=True)
class Summary:
    """Why a worker stopped, and how many deliveries had each outcome."""

    reason: str
    handled: int
    discarded: int
    released: int
    retried: int
    failed: int


class Limits:
    def __init__(self, options: WorkerOptions) -> None:
        if unknown := options.keys() - WorkerOptions.__annotations__.keys():
            raise TypeError(f"a worker has no option {min(unknown)!r}")
        self.concurrency = options.get("concurrency", DEFAULT_CONCURRENCY)
        self.deliveries = options.get("limit")
        self.when_empty = options.get("stop_when_empty", False)
        seconds, memory = options.get("time_limit"), options.get("memory_limit")
        self.grace = to_seconds(options.get("grace", DEFAULT_GRACE))
        self.reason: str | None = None
        """Why the worker is stopping, once it is."""
        self._seconds = None if seconds is None else to_seconds(seconds)
        self._memory = None if memory is None else parse_size(memory)
        self._failures = options.get("failure_limit")
        if not 1 <= self.concurrency <= _MOST_CONCURRENCY:
            raise ConfigurationError(f"concurrency must be from 1 to {_MOST_CONCURRENCY:,}")
        if any(count is not None and count < 1 for count in (self.deliveries, self._failures)):
            raise ConfigurationError("limit and failure_limit must be at least 1")
        self._counts: Counter[Kind] = Counter()
        self._started = 0
        self._since: float | None = None
        self._awaited_retries: dict[tuple[Feed | None, str], float] = {}

    def seconds_left(self) -> float | None:
        self._since = self._since or monotonic()
        return None if self._seconds is None else self._since + self._seconds - monotonic()

    @property
    def awaited(self) -> float:
        """Until when something may yet come back, that `stop_when_empty` has to see through."""
        return max(self._awaited_retries.values(), default=0)

    def await_until(self, instant: float) -> None:
        self._awaited_retries[None, ""] = max(instant, self.awaited)

    def spent(self) -> dict[str, Any]:
        """For the process that replaces this one to `resume`."""
        return {"counts": self._counts, "since": self._since}

    def resume(self, spent: dict[str, Any]) -> None:
        self._counts.update({Kind(kind): count for kind, count in spent["counts"].items()})
        self._started, self._since = self._counts.total(), spent["since"]

    def count_start(self) -> str | None:
        self._started += 1
        return "message limit reached" if self._started == self.deliveries else None

    def await_successor(self, feed: Feed, id: str, delay: float | None) -> None:
        if self.when_empty:
            self._awaited_retries.pop((feed, id), None)
            if delay and delay <= _RETRY_HORIZON:
                self._awaited_retries[feed, id] = monotonic() + delay + _RETRY_LATENESS

    def count(self, outcome: Outcome, feed: Feed) -> str | None:
        """Take in an outcome, and give the reason to stop if it brings one."""
        self._counts[outcome.kind] += 1
        if self.when_empty:
            self.await_successor(feed, outcome.id, outcome.delay)
        if (
            self._failures
            and self._counts[Kind.RETRY] + self._counts[Kind.FAILED] >= self._failures
        ):
            return "failure limit reached"
        if self._memory and resident_bytes() > self._memory:
            return "memory limit reached"
        return None

    def all_empty(self, feeds: Sequence[Feed | Supplier]) -> bool:
        """True if every queue was seen empty after the last thing that could have added to one."""
        if any(feed.held for feed in feeds):
            return False
        last_change = max(self.awaited, *(feed.settled_at for feed in feeds))
        return all(feed.found_empty_at > last_change for feed in feeds)

    def summary(self) -> Summary:
        return Summary(self.reason or "", *(self._counts[kind] for kind in Kind))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss
