"""Sending on what has been committed to the outbox.

It polls, as a NOTIFY would make each of the application's commits take a server-wide lock.
"""

import logging
import threading
from collections import defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from time import monotonic

from messenger.errors import OutcomeUnknown, StoreError, describe, is_passing
from messenger.link import Link
from messenger.outbox.courier import Courier, Errors
from messenger.outbox.tables import Outbox, Row
from messenger.workflows.engine import Engine

logger = logging.getLogger("messenger.outbox")

# An outbox that was lately in use is polled most often.
_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.08
_POLL_PER_IDLE_SECOND = 0.05
# For each transport: one is claimed while the other is sent.
_BATCHES_IN_HAND = 2
_PAUSE_IN_AN_OUTAGE = 1.0
_LONGEST_BACK_OFF = 60.0
_PRUNING_INTERVAL = 60.0
_TIME_TO_FINISH = 1.5


@dataclass(eq=False)
class _Flight:
    """The rows that are on their way to one transport."""

    transport: str
    rows: list[Row]
    errors: Future[Errors]
    leased_at: float


class Relay:
    """A chore. Each batch is sent on a thread of its own, so none waits for another's broker."""

    def __init__(
        self, outbox: Outbox, engine: Engine, home: tuple[Link, str] | None, lease: float
    ) -> None:
        """`home` is the queue for the parts of a workflow that have no route."""
        self.settled_at = self.found_empty_at = 0.0
        self._sent = 0
        self._outbox = outbox
        self._courier = Courier(outbox, engine, home)
        self._lease = lease
        self._flights: list[_Flight] = []
        self._down_until: dict[str, float] = {}
        self._prune_at = 0.0

    @property
    def held(self) -> int:
        return len(self._flights)

    def __call__(self) -> float:
        self._tend_flights()
        started = monotonic()
        for transport in self._outbox.ready_transports():
            if started >= self._down_until.get(transport, 0):
                self._take_off(transport)
        if started >= self._prune_at and not self._outbox.prune_inbox():
            self._prune_at = started + _PRUNING_INTERVAL
        idle = (started - self.settled_at) * _POLL_PER_IDLE_SECOND
        pause = min(_SHORTEST_POLL + idle, _LONGEST_POLL)
        if not self._flights:
            self.found_empty_at = started
            return pause
        wait([flight.errors for flight in self._flights], pause, FIRST_COMPLETED)
        return 0

    def drain(self) -> int:
        """Go on until what is left has failed, or is with another relay. Gives how many went."""
        while True:
            self()
            self._down_until = dict.fromkeys(self._down_until, float("inf"))
            if not self._flights:
                return self._sent

    def finish(self) -> None:
        """What is still in flight after a moment is sent again once its lease has run out."""
        wait([flight.errors for flight in self._flights], _TIME_TO_FINISH)
        try:
            self._tend_flights()
        finally:
            self._outbox.database.close()

    def _take_off(self, transport: str) -> None:
        ahead = [flight for flight in self._flights if flight.transport == transport]
        leased_at = monotonic()
        if len(ahead) < _BATCHES_IN_HAND and (rows := self._outbox.claim(transport, self._lease)):
            self._flights.append(flight := _Flight(transport, rows, Future(), leased_at))
            name = f"messenger: relay to {transport}"
            threading.Thread(target=self._fly, args=(flight, ahead), name=name, daemon=True).start()

    def _fly(self, flight: _Flight, ahead: list[_Flight]) -> None:
        """In its turn. It does not overtake rows that an outage has kept back."""
        outage = next((e for each in ahead for e in each.errors.result() if _is_outage(e)), None)
        rows = flight.rows
        flight.errors.set_result([outage] * len(rows) if outage else self._courier.send(rows))

    def _tend_flights(self) -> None:
        for flight in list(self._flights):
            if flight.errors.done():
                self._settle(flight.transport, flight.rows, flight.errors.result())
                self._flights.remove(flight)
            elif (now := monotonic()) > flight.leased_at + self._lease / 3:
                self._outbox.renew([row.id for row in flight.rows], self._lease)
                flight.leased_at = now

    def _settle(self, transport: str, rows: list[Row], errors: Errors) -> None:
        sent = []
        unsent: dict[str, list[int]] = defaultdict(list)
        refused: dict[tuple[str, float], list[int]] = defaultdict(list)
        for row, error in zip(rows, errors, strict=True):
            if error is None:
                sent.append(row.id)
            elif _is_outage(error):
                unsent[_reason(error)].append(row.id)
            else:
                pause = min(2.0 ** min(row.attempts, 20), _LONGEST_BACK_OFF)
                refused[_reason(error), pause].append(row.id)
        self._outbox.settle(sent, unsent, refused)
        if sent:
            self._sent += len(sent)
            self.settled_at = monotonic()
        for (reason, pause), ids in refused.items():
            more = f" and {len(ids) - 1:,} more" if ids[1:] else ""
            logger.error(
                "Cannot send row %d%s of the outbox. Next try in %gs. %s",
                ids[0],
                more,
                pause,
                reason,
            )
        if not unsent:
            self._down_until.pop(transport, None)
            return
        if transport not in self._down_until:
            logger.warning(
                "The outbox keeps its messages for %s. %s", transport, next(iter(unsent))
            )
        self._down_until[transport] = monotonic() + _PAUSE_IN_AN_OUTAGE


def _is_outage(error: BaseException | None) -> bool:
    """Of the broker, which all of a transport's rows need."""
    return error is not None and is_passing(error) and not isinstance(error, StoreError)


def _reason(error: BaseException) -> str:
    """Without the advice to dispatch it again, which is the relay's job."""
    return error.reason if isinstance(error, OutcomeUnknown) else describe(error)
