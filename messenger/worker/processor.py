"""Turning a delivery into an outcome: decode it, run its handlers, decide what follows."""

import logging
import os
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from messenger import clock
from messenger import headers as wire
from messenger.arrival import read_message, read_stamps
from messenger.catalog import Catalog
from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope, Status, new_id
from messenger.errors import (
    HandlerOverran,
    InvalidMessage,
    NoHandler,
    UndecodableMessage,
    WorkerCrashed,
    describe,
)
from messenger.handlers.attempt import Attempt
from messenger.handlers.handler import Handler
from messenger.handlers.host import Host
from messenger.handlers.signals import Discard, Release, Unrecoverable
from messenger.link import Link
from messenger.middleware.limits import take_turn
from messenger.rate_limit import RateLimit
from messenger.retry import RetryStrategy, Wait
from messenger.stamps import ReceivedStamp
from messenger.transport import Delivery, Packet, dead_letter_queue
from messenger.worker.herald import Herald
from messenger.worker.outcome import Kind, Outcome
from messenger.worker.returns import PARK_AT, crashes
from messenger.worker.ties import Ties
from messenger.workflows.engine import Engine
from messenger.workflows.tally import Tally

logger = logging.getLogger("messenger.worker")

_OUR_CODE = f"{Path(__file__).parents[1]}{os.sep}"
# A retry always waits in the broker: a full queue would refuse it if it were sent straight back.
_SHORTEST_WAIT = 0.001
# By then the process has ended, and the attempt that overran with it.
_WAIT_AFTER_OVERRUN = Wait(2)
# All that is behind it has the same limit, so a wait in the worker holds up nothing.
_PATIENCE_FOR_A_LIMIT = 10.0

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


@dataclass(frozen=True)
class Workshop:
    """What a worker processes messages with."""

    catalog: Catalog
    buses: Mapping[str | None, Dispatcher]
    """None is the default one."""
    engine: Engine
    tally: Tally


class Processor:
    def __init__(self, source: Source, workshop: Workshop, host: Host, *, is_trial: bool) -> None:
        self.source = source
        self._workshop = workshop
        self._buses = workshop.buses
        self._host = host
        self._is_trial = is_trial
        self._received = (ReceivedStamp(transport=source.link.name, queue=source.queue),)
        self._herald = Herald.if_heard(workshop.engine.tools.lifecycle, source.link.name, host)

    async def process(self, delivery: Delivery) -> Outcome:
        name = delivery.headers.get(wire.TYPE)
        outcome = Outcome(Kind.HANDLED, delivery.id or new_id(), str(name), attempt=1)
        state, ties, message = wire.FRESH, None, None
        try:
            state = wire.read_state(delivery.headers)
            outcome.attempt = state.attempt
            if state.due is not None and (remaining := state.due / 1000 - clock.now()) > 0:
                self._put_back(outcome, delivery, state.but(due=None), Wait(remaining))
                outcome.kind = Kind.RELEASED
                return outcome
            if state is not wire.FRESH and (state.batch or state.unique or state.chain is not None):
                ties = Ties(
                    self._workshop.engine, self._workshop.tally, self._host, delivery, state
                )
            deaths = crashes(delivery, state) if self._is_trial else 0
            message = self._decode(
                delivery, name, ties.own_body() if ties else delivery.body, deaths
            )
            bus = self._bus(state.bus)
            stamps = read_stamps(delivery.headers, state) + self._received
        except Exception as error:
            is_chained = state.chain is not None
            headers = wire.with_state(delivery.headers, _caught(state)) if is_chained else None
            self._park(outcome, delivery, headers or delivery.headers, {None: error})
        else:
            envelope = Envelope(message, outcome.id, stamps, Status.PENDING, state.attempt)
            attempt = Attempt(self._host, in_worker=True, skip=state.skip)
            origin = self._origin(delivery)[0]
            if ties or self.source.rate_limit or self._herald or deaths:
                envelope, may_run = await self._admit(envelope, attempt, bus, origin, ties, deaths)
            else:
                may_run = True
            if may_run:
                await bus.work(envelope, attempt, origin)
            if attempt.amendments and ties:
                delivery, state = _amended(delivery, state, ties, attempt)
            if attempt.errors:
                await self._follow_up(outcome, delivery, state, envelope, attempt, bus, origin)
            elif attempt.was_dropped:
                outcome.kind = Kind.DISCARDED
        if ties:
            await ties.end(
                outcome, partial(self._park_unfollowed, outcome, delivery, state, message)
            )
        if self._herald:
            outcome.steps.append(partial(self._herald.ended, outcome, message))
        return outcome

    def _decode(self, delivery: Delivery, name: object, body: bytes, deaths: int) -> Any:
        if delivery.problem:
            raise UndecodableMessage(delivery.problem)
        if deaths > PARK_AT:  # Even decoding it, or its `on_failure`, kills the worker.
            raise _crashed(deaths)
        if len(body) > (limit := self.source.link.max_body_size):
            raise UndecodableMessage(f"Its {len(body):,} bytes are over max_body_size, {limit:,}.")
        return read_message(self._workshop.catalog, name, body)

    async def _admit(
        self,
        envelope: Envelope[Any],
        attempt: Attempt,
        bus: Dispatcher,
        origin: str,
        ties: Ties | None,
        deaths: int,
    ) -> tuple[Envelope[Any], bool]:
        """What comes before the handlers. If they may not run, `attempt` says why."""
        try:
            if deaths == PARK_AT:
                raise _crashed(deaths)
            if ties:
                envelope = envelope.with_status(Status.PENDING, await ties.admit())
            if limit := self.source.rate_limit:
                await take_turn(limit, "", envelope, self._host, _PATIENCE_FOR_A_LIMIT)
        except (Discard, Release, WorkerCrashed) as error:
            attempt.note_from_middleware(error, bus.handlers_of(envelope, origin))
            return envelope, False
        if self._herald:
            await self._herald.received(envelope)
        return envelope, True

    def _park_unfollowed(
        self,
        outcome: Outcome,
        delivery: Delivery,
        state: wire.State,
        message: Any,
        error: Exception,
    ) -> None:
        """Its handlers are done, so a replay only tries the next step again."""
        done = {handler.digest for handler in self._bus(state.bus).handlers_for(type(message))}
        headers = wire.with_state(delivery.headers, _caught(state).but(skip=frozenset(done)))
        self._park(outcome, delivery, headers, {None: error})

    def _bus(self, name: str | None) -> Dispatcher:
        if bus := self._buses.get(name):
            return bus
        # With one bus there is no choice to get wrong, and the sender may be another service.
        if len(set(self._buses.values())) == 1:
            return self._buses[None]
        raise UndecodableMessage(f"It is for the bus {name!r}, which this worker does not have.")

    def _origin(self, delivery: Delivery) -> tuple[str, str]:
        """A message in a failure transport still belongs to the queue that it first failed on."""
        if self.source.holds_failures and (failure := wire.read_failure(delivery.headers)):
            return failure.transport, failure.queue
        return self.source.link.name, self.source.queue

    async def _follow_up(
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
            copy = copy.but(due=None, crashes=0, turns=None)
            outcome.kind, outcome.error = kind, next(iter(errors.values()))
            if kind is Kind.RELEASED:
                turns = dict(state.turns or {})
                for error in errors.values():
                    turns.update(error.turns if isinstance(error, Release) else {})
                copy = copy.but(releases=state.releases + 1, turns=turns or None)
                self._put_back(outcome, delivery, copy, waits[kind])
            elif kind is Kind.RETRY:
                copy = copy.but(attempt=state.attempt + 1, since=since)
                self._put_back(outcome, delivery, copy, waits[kind])
            else:
                self._park(
                    outcome, delivery, wire.with_state(delivery.headers, _caught(copy)), errors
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
        strategy = (handler and handler.retry) or self.source.retry
        try:
            wait = strategy.next_wait(envelope, error, failing_for=age)
        except Exception:
            logger.exception("The retry strategy failed, so %s is parked.", envelope.id)
            wait = None
        if wait is None:
            return Kind.FAILED, Wait(0)
        has_overrun = isinstance(error, HandlerOverran)
        return Kind.RETRY, max(wait, _WAIT_AFTER_OVERRUN) if has_overrun else wait

    def _put_back(
        self, outcome: Outcome, delivery: Delivery, state: wire.State, wait: Wait
    ) -> None:
        headers = wire.with_state(delivery.headers, state)
        packet = Packet(outcome.id, delivery.body, headers, self.source.queue)
        packet.delay, packet.leeway = max(wait.seconds, _SHORTEST_WAIT), wait.leeway
        outcome.delay = packet.delay
        outcome.successors.append((self.source.link, packet))

    def _park(
        self, outcome: Outcome, delivery: Delivery, headers: dict[str, Any], errors: Errors
    ) -> None:
        transport, queue = self._origin(delivery)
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
        if link := self.source.failure_link:
            # A failure transport is consumed like any other, so its attempts start afresh.
            headers, destination = wire.for_replay(headers), link.queues[0]
        else:
            link, destination = self.source.link, dead_letter_queue(self.source.queue)
        packet = Packet(outcome.id, delivery.body, wire.with_failure(headers, failure), destination)
        outcome.kind, outcome.error = Kind.FAILED, distinct[0]
        outcome.successors.append((link, packet))


def _amended(
    delivery: Delivery, state: wire.State, ties: Ties, attempt: Attempt
) -> tuple[Delivery, wire.State]:
    """As its copies are to be, if it has any: with the steps that its handlers added."""
    try:
        body, length = ties.amend(attempt.amendments)
    except InvalidMessage as error:
        attempt.errors.update(dict.fromkeys(attempt.successes, error))
        return delivery, state
    return replace(delivery, body=body), state.but(chain=length)


def _caught(state: wire.State) -> wire.State:
    return state.but(caught=state.chain is not None)


def _crashed(times: int) -> WorkerCrashed:
    return WorkerCrashed(
        f"It came back unfinished {times} times, the last few while running alone. It may be "
        "killing its worker, running out of memory, or outlasting the broker's patience."
    )


def format_traceback(error: BaseException) -> str:
    """Without our own frames, which are the same for every failure."""
    if isinstance(error, UndecodableMessage | WorkerCrashed):
        return ""
    try:
        report = traceback.TracebackException.from_exception(error, lookup_lines=False)
        report.stack[:] = [f for f in report.stack if not f.filename.startswith(_OUR_CODE)]
        text = "".join(report.format())
    except Exception:  # The error's own attributes are the user's code too.
        text = "".join(traceback.format_tb(error.__traceback__)) + describe(error)
    return text.encode(errors="backslashreplace").decode()
