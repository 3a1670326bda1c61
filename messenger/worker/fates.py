"""What follows from an error: a retry, a release or a dead letter, as a successor to send."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from messenger import clock
from messenger import headers as wire
from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope
from messenger.errors import (
    HandlerOverran,
    NoHandler,
    StoreError,
    WorkerCrashed,
    describe,
)
from messenger.handlers.attempt import Attempt
from messenger.handlers.handler import Handler
from messenger.handlers.signals import Release, Unrecoverable
from messenger.link import Link
from messenger.retry import RetryStrategy, Wait
from messenger.shared.rate_limit import RateLimit
from messenger.tracebacks import format_traceback
from messenger.transport import Delivery, Packet, dead_letter_queue
from messenger.worker.outcome import Kind, Outcome

logger = logging.getLogger("messenger.worker")

# A retry always waits in the broker: a full queue would refuse it if it were sent straight back.
_SHORTEST_WAIT = 0.001
# By then the process has ended, and the attempt that overran with it.
_WAIT_AFTER_OVERRUN = Wait(2)

Errors = dict[Handler | None, BaseException]


@dataclass(frozen=True)
class Source:
    """A queue to consume, with the rules of its transport."""

    link: Link
    queue: str
    retry: RetryStrategy
    failure_link: Link | None
    holds_failures: bool
    timeout: float | None
    rate_limit: RateLimit | None


class Fates:
    def __init__(self, source: Source) -> None:
        self._source = source

    def origin(self, delivery: Delivery) -> tuple[str, str]:
        """A message in a failure transport still belongs to the queue that it first failed on."""
        if self._source.holds_failures and (failure := wire.read_failure(delivery.headers)):
            return failure.transport, failure.queue
        return self._source.link.name, self._source.queue

    async def follow_up(
        self,
        outcome: Outcome,
        delivery: Delivery,
        state: wire.State,
        envelope: Envelope[Any],
        attempt: Attempt,
        bus: Dispatcher,
        origin: str,
    ) -> None:
        """Handlers with different fates get a copy each, which skips all the other handlers."""
        since = state.since or int(clock.now() * 1000)
        fates: dict[Kind, Errors] = {}
        waits: dict[Kind, Wait] = {}
        least_waits = {handler: run.least_wait for handler, run in attempt.runs}
        for handler, error in attempt.errors.items():
            kind, wait = self._fate(handler, error, envelope, clock.now() - since / 1000)
            fates.setdefault(kind, {})[handler] = error
            least = Wait(least_waits.get(handler, 0) if handler else 0)
            waits[kind] = max(wait, least, waits.get(kind, wait))
        kinds = sorted(fates, key=list(Kind).index)
        if state.unique or state.member or state.chain is not None:
            # Only a single copy could tell when it has ended, so all share the gravest fate.
            kinds, fates[kinds[-1]] = kinds[-1:], fates[kinds[-1]] | attempt.errors
        handlers = bus.handlers_of(envelope, origin)
        for kind in kinds:
            errors = fates[kind]
            others = {handler.digest for handler in handlers if handler not in errors}
            copy = state.but(skip=state.skip if None in errors else state.skip | others)
            copy = copy.but(due=None, crashes=0, turns=None, awaits_store=False)
            outcome.kind, outcome.error = kind, next(iter(errors.values()))
            if kind is Kind.RELEASED:
                turns = dict(state.turns or {})
                for error in errors.values():
                    turns.update(error.turns if isinstance(error, Release) else {})
                copy = copy.but(
                    releases=state.releases + 1,
                    turns=turns or None,
                    awaits_store=any(isinstance(e.__cause__, StoreError) for e in errors.values()),
                )
                self.put_back(outcome, delivery, copy, waits[kind])
            elif kind is Kind.RETRY:
                copy = copy.but(attempt=state.attempt + 1, since=since)
                self.put_back(outcome, delivery, copy, waits[kind])
            else:
                self.park(
                    outcome, delivery, wire.with_state(delivery.headers, caught(copy)), errors
                )
                for handler in filter(None, errors):
                    if not isinstance(errors[handler], Release):
                        await bus.run_on_failure(handler, envelope, attempt)

    def _fate(
        self, handler: Handler | None, error: BaseException, envelope: Envelope[Any], age: float
    ) -> tuple[Kind, Wait]:
        if isinstance(error, Release):
            return Kind.RELEASED, Wait(error.delay)
        if isinstance(error, Unrecoverable | WorkerCrashed) or (
            handler is None and isinstance(error, NoHandler)
        ):
            return Kind.FAILED, Wait(0)
        strategy = (handler and handler.retry) or self._source.retry
        try:
            wait = strategy.next_wait(envelope, error, failing_for=age)
        except Exception:
            logger.warning(
                "The retry strategy failed, so %s is parked.", envelope.id, exc_info=True
            )
            wait = None
        if wait is None:
            return Kind.FAILED, Wait(0)
        has_overrun = isinstance(error, HandlerOverran)
        return Kind.RETRY, max(wait, _WAIT_AFTER_OVERRUN) if has_overrun else wait

    def put_back(self, outcome: Outcome, delivery: Delivery, state: wire.State, wait: Wait) -> None:
        headers = wire.with_state(delivery.headers, state)
        packet = Packet(outcome.id, delivery.body, headers, self._source.queue)
        packet.delay, packet.leeway = max(wait.seconds, _SHORTEST_WAIT), wait.leeway
        outcome.delay = packet.delay
        outcome.successors.append((self._source.link, packet))

    def park(
        self, outcome: Outcome, delivery: Delivery, headers: dict[str, Any], errors: Errors
    ) -> None:
        transport, queue = self.origin(delivery)
        distinct = list({id(error): error for error in errors.values()}.values())
        failure = wire.Failure(
            transport=transport,
            queue=queue,
            attempts=outcome.attempt,
            failed_at=datetime.now(UTC),
            handlers=tuple(handler.name for handler in errors if handler),
            error="; ".join(map(describe, distinct)),
            traceback="\n".join(map(format_traceback, distinct)),
        )
        if link := self._source.failure_link:
            # A failure transport is consumed like any other, so its attempts start afresh.
            headers, destination = wire.for_replay(headers), link.queues[0]
        else:
            link, destination = self._source.link, dead_letter_queue(self._source.queue)
        packet = Packet(outcome.id, delivery.body, wire.with_failure(headers, failure), destination)
        outcome.kind, outcome.error = Kind.FAILED, distinct[0]
        outcome.successors.append((link, packet))


def caught(state: wire.State) -> wire.State:
    """As it is parked: its chain's `catch` is sent now, and not again after a replay."""
    return state.but(caught=state.chain is not None)
