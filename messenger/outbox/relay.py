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
from messenger.errors import OutcomeUnknown, StoreError, describe, is_passing
from messenger.handlers.host import Host
from messenger.link import Link
from messenger.loops import offload_for_caller, run_blocking
from messenger.outbox.tables import Outbox, Row, first_sends, shorten_delays
from messenger.plans import Plan, Send
from messenger.workflows.engine import Engine

logger = logging.getLogger("messenger.outbox")

# An outbox that was lately in use is polled most often.
_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.08
_POLL_PER_IDLE_SECOND = 0.05
_PAUSE_IN_AN_OUTAGE = 1.0
_LONGEST_BACK_OFF = 60.0
_PRUNING_INTERVAL = 60.0
_TIME_TO_FINISH = 1.5

Errors = Sequence[BaseException | None]


@dataclass
class _Flight:
    """The rows that are on their way to one transport."""

    rows: list[Row]
    errors: Future[Errors]
    leased_at: float


class _Impatient(Host):
    async def wait(self, seconds: float) -> bool:
        """A row that needs the store waits for it in the table, where it holds up no other."""
        return False


class Relay:
    """A chore. Each transport has one batch in flight, so none waits for another's broker."""

    def __init__(
        self, outbox: Outbox, engine: Engine, home: tuple[Link, str] | None, lease: float
    ) -> None:
        """`home` is the queue for the parts of a workflow that have no route."""
        self.settled_at = self.found_empty_at = 0.0
        self._sent = 0
        self._outbox = outbox
        self._engine = engine
        self._host = _Impatient(offload_for_caller, home)
        self._lease = lease
        self._flights: dict[str, _Flight] = {}
        self._down_until: dict[str, float] = {}
        self._prune_at = 0.0

    @property
    def held(self) -> int:
        return len(self._flights)

    def __call__(self) -> float:
        self._tend_flights()
        started = monotonic()
        for transport in self._outbox.ready_transports():
            if transport not in self._flights and started >= self._down_until.get(transport, 0):
                self._take_off(transport)
        if started >= self._prune_at and not self._outbox.prune_inbox():
            self._prune_at = started + _PRUNING_INTERVAL
        idle = (started - self.settled_at) * _POLL_PER_IDLE_SECOND
        pause = min(_SHORTEST_POLL + idle, _LONGEST_POLL)
        if not self._flights:
            self.found_empty_at = started
            return pause
        wait([flight.errors for flight in self._flights.values()], pause, FIRST_COMPLETED)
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
        wait([flight.errors for flight in self._flights.values()], _TIME_TO_FINISH)
        try:
            self._tend_flights()
        finally:
            self._outbox.database.close()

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
            elif (now := monotonic()) > flight.leased_at + self._lease / 3:
                self._outbox.renew([row.id for row in flight.rows], self._lease)
                flight.leased_at = now

    async def _send_all(self, rows: list[Row]) -> Errors:
        outage: list[StoreError] = []
        sends = (self._send(row, outage) for row in rows)
        return await asyncio.gather(*sends, return_exceptions=True)

    async def _send(self, row: Row, outage: list[StoreError]) -> None:
        plan = plans.load(Plan, row.plan)
        shorten_delays(plan, max(row.age - 0.001, 0))  # The age is in whole milliseconds.
        if not isinstance(plan, Send) or plan.unique:
            if outage:  # Each would wait out the store's timeout in turn.
                raise outage[0]
            for send in first_sends(plan):
                self._engine.tools.outlets.links(send)  # Raising any later would cancel a batch.
        try:
            await self._engine.launch(plan, self._host, repeats=True)
        except StoreError as error:
            outage.append(error)
            raise

    def _settle(self, transport: str, rows: list[Row], errors: Errors) -> None:
        sent = []
        unsent: dict[str, list[int]] = defaultdict(list)
        refused: dict[tuple[str, float], list[int]] = defaultdict(list)
        for row, error in zip(rows, errors, strict=True):
            if error is None:
                sent.append(row.id)
            elif is_passing(error) and not isinstance(error, StoreError):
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


def _reason(error: BaseException) -> str:
    """Without the advice to dispatch it again, which is the relay's job."""
    return error.reason if isinstance(error, OutcomeUnknown) else describe(error)
