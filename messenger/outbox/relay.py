"""Sending on what has been committed to the outbox.

It polls, as a NOTIFY would make each of the application's commits take a server-wide lock.
"""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from time import monotonic

from messenger import plans
from messenger.errors import OutcomeUnknown, describe, is_passing
from messenger.handlers.host import Host
from messenger.loops import run_blocking
from messenger.outbox.tables import Outbox, Row, first_sends
from messenger.plans import Plan
from messenger.workflows.engine import Engine

logger = logging.getLogger("messenger.outbox")

# An outbox that was lately in use is polled most often.
_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.08
_POLL_PER_IDLE_SECOND = 0.05
_PAUSE_IN_AN_OUTAGE = 1.0
_LONGEST_BACK_OFF = 300.0
_PRUNING_INTERVAL = 60.0
_TIME_TO_FINISH = 1.5

Errors = Sequence[BaseException | None]


@dataclass
class _Flight:
    """The rows that are on their way to one transport."""

    rows: list[Row]
    errors: Future[Errors]
    leased_at: float


class Relay:
    """A chore. Each transport has one batch in flight, so none waits for another's broker."""

    def __init__(self, outbox: Outbox, engine: Engine, host: Host, lease: float) -> None:
        self.sent = 0
        self._outbox = outbox
        self._engine = engine
        self._host = host
        self._lease = lease
        self._flights: dict[str, _Flight] = {}
        self._down_until: dict[str, float] = {}
        self._busy_at = self._prune_at = monotonic()

    def __call__(self) -> float:
        self._tend_flights()
        for transport in self._outbox.ready_transports():
            if transport not in self._flights and monotonic() >= self._down_until.get(transport, 0):
                self._take_off(transport)
        if monotonic() >= self._prune_at and not self._outbox.prune_inbox():
            self._prune_at = monotonic() + _PRUNING_INTERVAL
        idle = (monotonic() - self._busy_at) * _POLL_PER_IDLE_SECOND
        pause = min(_SHORTEST_POLL + idle, _LONGEST_POLL)
        if not self._flights:
            return pause
        wait([flight.errors for flight in self._flights.values()], pause, FIRST_COMPLETED)
        return 0

    def drain(self) -> int:
        """Go on until what is left has failed, or is with another relay. Gives how many went."""
        while True:
            self()
            self._down_until = dict.fromkeys(self._down_until, float("inf"))
            if not self._flights:
                return self.sent

    def finish(self) -> None:
        """What is still in flight after a moment is sent again once its lease has run out."""
        wait([flight.errors for flight in self._flights.values()], _TIME_TO_FINISH)
        self._tend_flights()

    def _take_off(self, transport: str) -> None:
        leased_at = monotonic()
        if rows := self._outbox.claim(transport, self._lease):
            self._flights[transport] = flight = _Flight(rows, Future(), leased_at)
            threading.Thread(
                target=lambda: flight.errors.set_result(run_blocking(self._send_all(rows))),
                name=f"messenger: relay to {transport}",
                daemon=True,
            ).start()

    def _tend_flights(self) -> None:
        for transport, flight in list(self._flights.items()):
            if flight.errors.done():
                self._settle(transport, flight.rows, flight.errors.result())
                del self._flights[transport]
                self._busy_at = monotonic()
            elif (now := monotonic()) > flight.leased_at + self._lease / 3:
                self._outbox.renew([row.id for row in flight.rows], self._lease)
                flight.leased_at = now

    async def _send_all(self, rows: list[Row]) -> Errors:
        return await asyncio.gather(*map(self._send, rows), return_exceptions=True)

    async def _send(self, row: Row) -> None:
        plan = plans.load(Plan, row.plan)
        waited = max(row.age - 0.001, 0)  # The database's clock is read in whole milliseconds.
        for send in first_sends(plan):
            send.delay = max(send.delay - waited, 0)
        await self._engine.launch(plan, self._host, repeats=True)

    def _settle(self, transport: str, rows: list[Row], errors: Errors) -> None:
        sent = []
        unsent: dict[str, list[int]] = defaultdict(list)
        refused: dict[tuple[str, float], list[int]] = defaultdict(list)
        for row, error in zip(rows, errors, strict=True):
            if error is None:
                sent.append(row.id)
            elif is_passing(error):
                unsent[_reason(error)].append(row.id)
            else:
                pause = min(2.0 ** min(row.attempts, 20), _LONGEST_BACK_OFF)
                refused[_reason(error), pause].append(row.id)
        self._outbox.settle(sent, unsent, refused)
        self.sent += len(sent)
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


def _reason(error: BaseException) -> str:
    """Without the advice to dispatch it again, which is the relay's job."""
    return error.reason if isinstance(error, OutcomeUnknown) else describe(error)
