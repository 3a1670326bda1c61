"""A rate limit that holds in every sliding window, across all workers.

Two logs of times are kept. The plan gives each newcomer a turn, so that it can wait in the broker
and come back once. The record of real starts is what enforces the limit.
"""

from dataclasses import dataclass, field
from math import inf
from typing import Any

from pydantic_core import from_json, to_json

from messenger import clock
from messenger.shared.storage import Storage, key_for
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
    ticks: float = field(default_factory=clock.ticks)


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
        self.margin = min(max(per * 0.05, 0.01), 0.25)
        self._storage = storage
        self._limit = limit
        self._period = per + self.margin
        self._idle_after = self._period + max(5 * self.margin, 0.25)

    def key(self, part: str) -> str:
        return key_for("rate", f"{len(self.name)}:{self.name}:{part}")

    def ask(self, key: str, turn: float | None, unused: Verdict | None = None) -> Verdict:
        """May a message start? `turn` is what it was told before, if it has asked.

        `unused` is a start that it was granted and did not make in time.
        """

        def attempt() -> tuple[list[Change], Verdict]:
            held, plan, starts, last_kept = self._read(key)
            now, its_turn = self._storage.now(), turn
            if unused:
                self._uncount(starts, unused, now)
            room_at = starts.next_free(now)
            # Those whose turn it is may be queued behind a long backlog of newcomers.
            is_going_spare = room_at <= now < plan.latest and now - last_kept > self._idle_after
            if jumps := its_turn is None and is_going_spare:
                its_turn = now
            if its_turn is None or (room_at > now and now - its_turn > _TURN_LASTS):
                its_turn = max(plan.next_free(now), plan.latest, room_at)
                plan.add(its_turn)
            if not (wait := max(its_turn - now, room_at - now, 0)):
                starts.add(now)
                last_kept = last_kept if jumps or unused else now
            elif its_turn == turn and not unused:
                return [], Verdict(wait, its_turn, now)
            return [self._write(key, held, plan, starts, last_kept)], Verdict(wait, its_turn, now)

        return self._storage.transact(key, attempt)

    def refund(self, key: str, unused: Verdict) -> None:
        def attempt() -> tuple[list[Change], None]:
            held, plan, starts, last_kept = self._read(key)
            self._uncount(starts, unused, self._storage.now())
            return [self._write(key, held, plan, starts, last_kept)], None

        self._storage.transact(key, attempt)

    def _uncount(self, starts: _Log, unused: Verdict, now: float) -> None:
        if now < unused.decided_at + self._period:  # Later it has gone, and another's would go.
            starts.remove(unused.decided_at)

    def _read(self, key: str) -> tuple[bytes | None, _Log, _Log, float]:
        [held] = self._storage.store.get([key])
        state: Any = from_json(held) if held else {"plan": [], "starts": [], "last": 0}
        # Turns are a little further apart than starts, so that lateness does not add up.
        plan = _Log(state["plan"], self._limit, self._period + self.margin / 5)
        return held, plan, _Log(state["starts"], self._limit, self._period), state["last"]

    def _write(self, key: str, held: bytes | None, plan: _Log, starts: _Log, last: float) -> Change:
        state = {"v": 1, "plan": plan.buckets, "starts": starts.buckets, "last": last}
        # If nobody asks for this long, nobody is coming for the turns: the queue was purged.
        return Change(key, held, to_json(state), 2 * self._period + _TURN_LASTS)
