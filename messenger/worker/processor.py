"""Turning a delivery into an outcome: decode it, run its handlers, decide what follows."""

import logging
import os
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from time import time
from typing import Any

from messenger import headers as wire
from messenger.catalog import Catalog
from messenger.codec import decode_message, decode_stamps
from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope, Status, new_id
from messenger.errors import HandlerOverran, NoHandler, UndecodableMessage, WorkerCrashed, describe
from messenger.handlers.attempt import Attempt
from messenger.handlers.handler import Handler
from messenger.handlers.host import Host
from messenger.handlers.signals import Release, Unrecoverable
from messenger.link import Link
from messenger.retry import RetryStrategy, Wait
from messenger.stamps import ReceivedStamp
from messenger.transport import Delivery, Packet, dead_letter_queue
from messenger.worker.outcome import Kind, Outcome
from messenger.worker.returns import PARK_AT, crashes

logger = logging.getLogger("messenger.worker")

_OUR_CODE = f"{Path(__file__).parents[1]}{os.sep}"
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


@dataclass(frozen=True)
class Workshop:
    """What a worker processes messages with."""

    catalog: Catalog
    buses: Mapping[str | None, Dispatcher]
    """None is the default one."""


class Processor:
    def __init__(self, source: Source, workshop: Workshop, host: Host, *, is_trial: bool) -> None:
        self.source = source
        self._catalog = workshop.catalog
        self._buses = workshop.buses
        self._host = host
        self._is_trial = is_trial
        self._received = (ReceivedStamp(transport=source.link.name, queue=source.queue),)

    async def process(self, delivery: Delivery) -> Outcome:
        name = delivery.headers.get(wire.TYPE)
        outcome = Outcome(Kind.HANDLED, delivery.id or new_id(), str(name), attempt=1)
        try:
            state = wire.read_state(delivery.headers)
            outcome.attempt = state.attempt
            if state.due is not None and (remaining := state.due / 1000 - time()) > 0:
                self._put_back(outcome, delivery, state.but(due=None), Wait(remaining))
                outcome.kind = Kind.RELEASED
                return outcome
            deaths = crashes(delivery, state) if self._is_trial else 0
            if deaths > PARK_AT:  # Even decoding it, or its `on_failure`, kills the worker.
                raise _crashed(deaths)
            bus = self._bus(state.bus)
            envelope = self._decode(outcome, name, delivery.body, state)
        except Exception as error:
            self._park(outcome, delivery, delivery.headers, {None: error})
            return outcome

        attempt = Attempt(self._host, in_worker=True, skip=state.skip)
        origin, _ = self._origin(delivery)
        if deaths == PARK_AT:
            attempt.note_from_middleware(
                _crashed(deaths), bus.handlers_for(type(envelope.message), origin)
            )
        else:
            await bus.work(envelope, attempt, origin)
        if attempt.errors:
            await self._follow_up(outcome, delivery, state, envelope, attempt, bus, origin)
        elif attempt.was_dropped:
            outcome.kind = Kind.DISCARDED
        return outcome

    def _decode(
        self, outcome: Outcome, name: object, body: bytes, state: wire.State
    ) -> Envelope[Any]:
        if not isinstance(name, str):
            raise UndecodableMessage(f"It has no `{wire.TYPE}` header to say what it is.")
        if len(body) > (limit := self.source.link.max_body_size):
            raise UndecodableMessage(f"Its {len(body):,} bytes are over max_body_size, {limit:,}.")
        if (message_class := self._catalog.find(name)) is None:
            raise UndecodableMessage(
                f"This worker knows no message called {name!r}. Deploy its class and a handler, "
                "or add the name to the class's aliases, then replay it."
            )
        stamps = decode_stamps(state) + self._received if state.stamps else self._received
        message = decode_message(message_class, body)
        return Envelope(message, outcome.id, stamps, Status.PENDING, state.attempt)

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
        since = state.since or int(time() * 1000)
        fates: dict[Kind, Errors] = {}
        waits: dict[Kind, Wait] = {}
        for handler, error in attempt.errors.items():
            kind, wait = self._fate(handler, error, envelope, time() - since / 1000)
            fates.setdefault(kind, {})[handler] = error
            waits[kind] = max(wait, waits.get(kind, wait))
        handlers = bus.handlers_for(type(envelope.message), origin)
        for kind in sorted(fates, key=list(Kind).index):
            errors = fates[kind]
            others = {handler.digest for handler in handlers if handler not in errors}
            copy = state.but(skip=state.skip if None in errors else state.skip | others)
            copy = copy.but(due=None, crashes=0)
            outcome.kind, outcome.error = kind, next(iter(errors.values()))
            if kind is Kind.RELEASED:
                self._put_back(
                    outcome, delivery, copy.but(releases=state.releases + 1), waits[kind]
                )
            elif kind is Kind.RETRY:
                copy = copy.but(attempt=state.attempt + 1, since=since)
                self._put_back(outcome, delivery, copy, waits[kind])
            else:
                self._park(outcome, delivery, wire.with_state(delivery.headers, copy), errors)
                for handler in filter(None, errors):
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
        return Kind.RETRY, max(wait, _WAIT_AFTER_OVERRUN) if isinstance(
            error, HandlerOverran
        ) else wait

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
