"""A worker's end of `control` and `statistics`: it obeys the one, and reports to the other."""

import logging
import os
import socket
import threading
from collections import defaultdict, deque
from datetime import UTC, datetime
from secrets import token_hex

from messenger import clock
from messenger.errors import MessengerError, StoreUnavailable
from messenger.operations.control import Control, Orders
from messenger.operations.meter import Reading
from messenger.operations.statistics import REPORT_INTERVAL, Activity, Statistics, WorkerStatus
from messenger.shared.storage import Storage
from messenger.worker.limits import resident_bytes
from messenger.worker.worker import Worker

logger = logging.getLogger("messenger.worker")

_LOOK_INTERVAL = 0.5


class Follower:
    """Its worker takes nothing until the first look has said whether it is paused."""

    def __init__(self, worker: Worker, control: Control, storage: Storage, born: float) -> None:
        """`born` is by `clock.ticks`."""
        self._worker = worker
        self._control = control
        self._storage = storage
        self._born = born
        self._orders: Orders | None = None
        for feed in worker.feeds:
            feed.is_paused = None

    def look(self) -> float:
        """A chore. While the store is away, the last orders stand."""
        try:
            orders = self._control.orders()
        except StoreUnavailable:
            raise
        except MessengerError:  # Such as a missing table, in which nobody has put a pause either.
            self._obey(self._orders or Orders())
            raise
        self._obey(orders)
        return _LOOK_INTERVAL

    def _obey(self, orders: Orders) -> None:
        if self._is_to_stop(orders.stop_at):
            return self._worker.stop("stop-workers")
        was_paused = self._orders.paused if self._orders else frozenset()
        self._orders = orders
        for feed in self._worker.feeds:
            if feed.is_paused != (is_paused := feed.link.name in orders.paused):
                feed.pause(is_paused)
        for name in sorted((was_paused ^ orders.paused).intersection(self._worker.transports)):
            logger.warning("%s %s.", "Paused" if name in orders.paused else "Resumed", name)
        return None

    def _is_to_stop(self, stop_at: float | None) -> bool:
        if stop_at is None:
            return False
        if self._orders:
            return stop_at != self._orders.stop_at
        return stop_at > self._storage.now() - (clock.ticks() - self._born)


class Reporter:
    def __init__(self, worker: Worker, statistics: Statistics) -> None:
        self._worker = worker
        self._statistics = statistics
        self._id = token_hex(8)
        self._started_at = datetime.now(UTC)
        self._readings: deque[Reading] = deque()
        self._has_left = False
        self._reporting = threading.Lock()

    def add(self, readings: list[Reading]) -> None:
        self._readings += readings

    def report(self) -> float:
        """A chore. What the store cannot take is dropped, and leaves a gap in the history."""
        with self._reporting:
            activities = defaultdict[str, Activity](Activity)
            while self._readings:
                each = self._readings.popleft()
                activity = Activity({each.outcome: each.run.count}, each.wait, each.run)
                activities[each.transport].add(activity)
            if activities:
                self._statistics.record(activities)
            self._statistics.announce(self._id, None if self._has_left else self._status())
        return REPORT_INTERVAL

    def leave(self) -> None:
        self._has_left = True
        self.report()

    def _status(self) -> WorkerStatus:
        worker = self._worker
        return WorkerStatus(
            id=self._id,
            host=socket.gethostname(),
            pid=os.getpid(),
            started_at=self._started_at,
            transports=worker.transports,
            concurrency=worker.limits.concurrency,
            busy=worker.busy,
            memory=resident_bytes(),
            paused=tuple(dict.fromkeys(feed.link.name for feed in worker.feeds if feed.is_paused)),
        )
