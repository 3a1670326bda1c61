"""A rate limit that holds in every sliding window, across all workers.

Two logs of times are kept. The plan gives each newcomer a turn, so that it can wait in the broker
and come back once. The record of real starts is what enforces the limit.
"""

from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import Any

from pydantic_core import from_json, to_json

from messenger.storage import Storage, key_for
from messenger.store import Change

_BUCKETS_A_WINDOW = 100
# A turn that is older than this has been missed, and holds no place in the line.
_TURN_LASTS = 2.0


@dataclass(frozen=True)
class Verdict:
    wait: float
    """0: it is counted, and may start now."""
    turn: float
    """When its turn is or was, on the store's clock."""
    decided_at: float
    ticks: float = field(default_factory=monotonic)


class _Log:
    """The latest `limit` times, as pairs of a time and a count."""

    def __init__(self, buckets: list[list[float]], limit: int, period: float) -> None:
        self.buckets = buckets
        self._limit = limit
        self._period = period

    @property
    def latest(self) -> float:
        return self.buckets[-1][0] if self.buckets else -inf

    def next_free(self, now: float) -> float:
        self.buckets[:] = [bucket for bucket in self.buckets if bucket[0] + self._period > now]
        excess = sum(count for _, count in self.buckets) - self._limit
        for time, count in self.buckets:
            if 0 <= excess < count:
                return time + self._period
            excess -= count
        return now

    def add(self, time: float) -> None:
        """A time that is close to the latest joins it, and both count from the later."""
        time, width = max(time, self.latest), self._period / _BUCKETS_A_WINDOW
        if self.buckets and time // width == self.latest // width:
            self.buckets[-1] = [time, self.buckets[-1][1] + 1]
        else:
            self.buckets.append([time, 1])
        if sum(count for _, count in self.buckets) > self._limit:
            self.remove(-inf)

    def remove(self, time: float) -> None:
        """The first that was added at that time or after it."""
        if bucket := next((bucket for bucket in self.buckets if bucket[0] >= time), None):
            bucket[1] -= 1
            if not bucket[1]:
                self.buckets.remove(bucket)


class RateLimit:
    def __init__(self, storage: Storage, name: str, limit: int, per: float) -> None:
        self.name = name
        # A handler starts a moment after it is counted, so the window is this much longer.
        self._margin = min(max(per * 0.05, 0.01), 0.25)
        self._storage = storage
        self._limit = limit
        self._period = per + self._margin

    def key(self, part: str) -> str:
        return key_for("rate", f"{len(self.name)}:{self.name}:{part}")

    def ask(self, key: str, turn: float | None) -> Verdict:
        """May a message start? `turn` is what it was told before, if it has asked."""

        def attempt() -> tuple[list[Change], Verdict]:
            held, plan, starts, last_start = self._read(key)
            now, its_turn = self._storage.now(), turn
            room_at = starts.next_free(now)
            if now - last_start > 2 * self._period + _TURN_LASTS:
                plan.buckets.clear()  # Nobody is coming for those turns: the queue was purged.
            if its_turn is None or (room_at > now and now - its_turn > _TURN_LASTS):
                its_turn = max(plan.next_free(now), plan.latest, room_at)
                plan.add(its_turn)
            if not (wait := max(its_turn - now, room_at - now, 0)):
                starts.add(last_start := now)
            elif its_turn == turn:
                return [], Verdict(wait, its_turn, now)
            return [self._write(key, held, plan, starts, last_start)], Verdict(wait, its_turn, now)

        return self._storage.transact(key, attempt)

    def is_stale(self, verdict: Verdict) -> bool:
        return monotonic() - verdict.ticks > self._margin / 2

    def postpone(self, key: str, verdict: Verdict) -> None:
        """Count a start from now, as its process was held up after the verdict."""

        def attempt() -> tuple[list[Change], None]:
            held, plan, starts, _ = self._read(key)
            starts.remove(verdict.decided_at)
            starts.add(now := self._storage.now())
            return [self._write(key, held, plan, starts, now)], None

        self._storage.transact(key, attempt)

    def _read(self, key: str) -> tuple[bytes | None, _Log, _Log, float]:
        [held] = self._storage.store.get([key])
        state: Any = from_json(held) if held else {"plan": [], "starts": [], "last": 0}
        # Turns are a little further apart than starts, so that lateness does not add up.
        plan = _Log(state["plan"], self._limit, self._period + self._margin / 5)
        return held, plan, _Log(state["starts"], self._limit, self._period), state["last"]

    def _write(self, key: str, held: bytes | None, plan: _Log, starts: _Log, last: float) -> Change:
        state = {"v": 1, "plan": plan.buckets, "starts": starts.buckets, "last": last}
        return Change(key, held, to_json(state), 3 * self._period + _TURN_LASTS)
