"""Schedules. Every worker runs each one, and the store decides which of them sends a tick."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Literal

from pydantic_core import from_json, to_json

from messenger import clock
from messenger.dispatcher import Dispatcher
from messenger.envelope import wrap
from messenger.errors import StoreError
from messenger.shared.storage import Storage, key_for
from messenger.stamps import ScheduledStamp
from messenger.store import Change
from messenger.workflows.planner import derived_id
from messenger.workflows.timing import Timing

# A tick that fell in a gap this short, as in a deploy, is late and not missed.
_GRACE = 60.0
# A worker that was held up this briefly sends each tick that passed meanwhile.
_HICCUP = 10.0
_LONGEST_SLEEP = 5.0
_NOT_SENT = 0

_Owed = dict[float, float]
"""Ticks that are claimed and not known to be sent, each with the time when its claim lapses."""


@dataclass(frozen=True)
class Schedule:
    name: str
    message: object
    timing: Timing
    transport: str | None = None
    missed: Literal["skip", "latest", "catch_up"] = "skip"

    def next_runs(self, count: int = 3) -> list[datetime]:
        runs = [clock.now()]
        for _ in range(count):
            runs.append(self.timing.after(runs[-1]))
        return [datetime.fromtimestamp(run, self.timing.zone) for run in runs[1:] if run < 2**37]


class Scheduler:
    def __init__(self, schedules: list[Schedule], storage: Storage, bus: Dispatcher) -> None:
        self._schedules = schedules
        self._storage = storage
        self._bus = bus
        self._started: float | None = None
        self._look_at = dict.fromkeys((schedule.name for schedule in schedules), 0.0)

    def tick(self) -> float:
        """Send what is due, and give the seconds until more may be."""
        storage, errors = self._storage, []
        self._started = self._started or storage.now()
        for schedule in self._schedules:
            if self._look_at[schedule.name] <= storage.now():
                try:
                    self._send_if_due(schedule, key_for("schedule", schedule.name))
                except Exception as error:  # The other schedules may have other transports.
                    errors.append(error)
        if errors:
            raise errors[0]
        return min(max(min(self._look_at.values()) - storage.now(), 0), _LONGEST_SLEEP)

    def _send_if_due(self, schedule: Schedule, key: str) -> None:
        tick = self._storage.transact(key, partial(self._claim, schedule, key))
        if tick is None:
            return
        stamp = ScheduledStamp(
            schedule=schedule.name, at=datetime.fromtimestamp(tick, schedule.timing.zone)
        )
        id = derived_id(schedule.name, tick)
        envelope = wrap(schedule.message, transport=schedule.transport, id=id, stamps=[stamp])
        is_sent = not self._bus.sender.is_routed(envelope)  # An inline handler has no retries.
        try:
            self._bus.dispatch(envelope)
            is_sent = True
        finally:
            self._storage.transact(key, partial(self._report, key, tick, is_sent))

    def _claim(self, schedule: Schedule, key: str) -> tuple[list[Change], float | None]:
        held, last, owed = self._read(key)
        now = self._storage.now()
        upcoming = self._next_to_send(schedule, last, now)
        if upcoming <= now and schedule.missed != "catch_up":  # What could not be sent is missed.
            owed = {tick: lapses for tick, lapses in owed.items() if lapses != _NOT_SENT}
        tick = min((tick for tick, lapses in owed.items() if lapses < now), default=None)
        if tick is None and upcoming <= now:
            tick = last = upcoming
        if tick is None:
            self._look_at[schedule.name] = min([upcoming, *owed.values()])
            return [] if held else [_written(key, held, last, owed)], None
        return [_written(key, held, last, owed | {tick: now + self._storage.lease})], tick

    def _next_to_send(self, schedule: Schedule, last: float, now: float) -> float:
        if schedule.missed == "catch_up":
            return schedule.timing.after(last)
        assert self._started is not None
        watching_since = max(self._started, now - _HICCUP)
        missed = schedule.timing.by(watching_since)
        if missed > last and (schedule.missed == "latest" or now - missed <= _GRACE):
            return missed
        return schedule.timing.after(max(last, watching_since))

    def _report(self, key: str, tick: float, is_sent: bool) -> tuple[list[Change], None]:
        held, last, owed = self._read(key)
        if owed.pop(tick, None) is not None and not is_sent:
            owed[tick] = _NOT_SENT
        return [_written(key, held, last, owed)], None

    def _read(self, key: str) -> tuple[bytes | None, float, _Owed]:
        [held] = self._storage.store.get([key])
        state = from_json(held) if held else {"last": self._started, "owed": []}
        if state.get("v", 1) != 1:
            raise StoreError("A newer version of Messenger runs this schedule. Upgrade.")
        return held, state["last"], dict(state["owed"])


def _written(key: str, held: bytes | None, last: float, owed: _Owed) -> Change:
    return Change(key, held, to_json({"v": 1, "last": last, "owed": list(owed.items())}))
