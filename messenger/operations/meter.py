"""Measuring a worker's outcomes, for both the statistics and the metrics.

A message costs one look-up and one append. The sums are made twice a second, on another thread.
"""

import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import time

from messenger import headers as wire
from messenger.catalog import Catalog
from messenger.message import wire_name
from messenger.operations.statistics import Durations
from messenger.transport import AS_SENT, Delivery
from messenger.worker.outcome import Outcome

BOUNDS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
UNKNOWN_TYPE = "unknown"

_INTERVAL = 0.5
# Of a series' waits in one interval: all of the first few, and then a sample.
_ALL_UP_TO, _THEN_ONE_IN = 64, 32
_DEFAULT_ID = re.compile("[0-9a-f]{32}")
# An id that is older than this is more likely a random one.
_OLDEST_ID = 7 * 86400


@dataclass
class Histogram(Durations):
    up_to: tuple[int, ...] = (0,) * len(BOUNDS)
    """How many were within each of `BOUNDS`."""

    def add(self, other: Durations) -> None:
        assert isinstance(other, Histogram)
        super().add(other)
        self.up_to = tuple(map(sum, zip(self.up_to, other.up_to, strict=True)))


@dataclass(frozen=True)
class Reading:
    """The deliveries of one series since the last reading."""

    transport: str
    type: str
    outcome: str
    run: Histogram
    wait: Histogram


Sink = Callable[[list[Reading]], None]
_Key = tuple[str, str, str]
_Series = tuple[list[float], list[float], list[float]]
"""Run times, wait times, and sampled wait times."""


class Meter:
    def __init__(self, catalog: Catalog, sinks: Sequence[Sink]) -> None:
        self._catalog = catalog
        self._sinks = sinks
        self._series: dict[_Key, _Series] = {}
        self._flushing = threading.Lock()

    def observe(self, outcome: Outcome, delivery: Delivery, transport: str) -> None:
        try:
            series = self._series[transport, outcome.type, outcome.kind]
        except KeyError:
            series = self._series_for(outcome, transport)
        runs = series[0]
        runs.append(outcome.seconds)
        count = len(runs)
        if (count <= _ALL_UP_TO or not count % _THEN_ONE_IN) and (due := _ready_at(delivery)):
            series[1 if count <= _ALL_UP_TO else 2].append(max(time() - outcome.seconds - due, 0))

    def flush(self) -> float:
        """A chore: give the sinks what has happened since the last time."""
        with self._flushing:
            readings = []
            for key, (runs, waits, sampled_waits) in list(self._series.items()):
                if runs:
                    readings.append(reading := Reading(*key, _drain(runs), _drain(waits)))
                    reading.wait.add(_drain(sampled_waits, _THEN_ONE_IN))
            for sink in self._sinks if readings else ():
                sink(readings)
        return _INTERVAL

    def _series_for(self, outcome: Outcome, transport: str) -> _Series:
        """A sender can make up any number of names, so only those of our classes get a series."""
        message_class = self._catalog.find(outcome.type)
        name = wire_name(message_class) if message_class else UNKNOWN_TYPE
        return self._series.setdefault((transport, name, outcome.kind), ([], [], []))


def _drain(seconds: list[float], weight: int = 1) -> Histogram:
    """Take what is in a list to which another thread appends."""
    taken = sorted(seconds[:])
    del seconds[: len(taken)]
    up_to = tuple(weight * bisect_right(taken, bound) for bound in BOUNDS)
    return Histogram(weight * len(taken), weight * sum(taken), taken[-1] if taken else 0, up_to)


def _ready_at(delivery: Delivery) -> float | None:
    if (ready_at := delivery.ready_at()) != AS_SENT:
        return ready_at
    # A default id starts with its millisecond. Messages with these headers have derived ids.
    is_first_hand = wire.STATE not in delivery.headers and wire.CAUSATION not in delivery.headers
    if not (is_first_hand and delivery.id and _DEFAULT_ID.fullmatch(delivery.id)):
        return None
    sent_at = int(delivery.id[:12], 16) / 1000
    return sent_at if abs(time() - sent_at) < _OLDEST_ID else None
