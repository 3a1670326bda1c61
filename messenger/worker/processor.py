"""Turning a delivery into an outcome: decode it, run its handlers, decide what follows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from messenger import clock
from messenger import headers as wire
from messenger.arrival import read_message, read_stamps
from messenger.catalog import Catalog
from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope, Status, new_id
from messenger.errors import (
    InvalidMessage,
    UndecodableMessage,
    WorkerCrashed,
)
from messenger.handlers.attempt import Attempt
from messenger.handlers.host import Host
from messenger.handlers.signals import Discard, Release, waiting_for_store
from messenger.loops import in_thread
from messenger.middleware.limits import take_turn
from messenger.retry import Wait
from messenger.stamps import ReceivedStamp
from messenger.transport import Delivery
from messenger.worker.fates import Fates, Source, caught
from messenger.worker.herald import Herald
from messenger.worker.outcome import Kind, Outcome
from messenger.worker.returns import PARK_AT, crashes
from messenger.worker.ties import Ties
from messenger.workflows.engine import Engine
from messenger.workflows.tally import Tally

# All that is behind it has the same limit, so a wait in the worker holds up nothing.
_PATIENCE_FOR_A_LIMIT = 10.0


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
        self._fates = Fates(source)
        self._workshop = workshop
        self._buses = workshop.buses
        self._host = host
        self._is_trial = is_trial
        self._received = (ReceivedStamp(transport=source.link.name, queue=source.queue),)
        self._herald = Herald.if_heard(workshop.engine.tools.lifecycle, source.link.name, host)

    async def process(self, delivery: Delivery) -> Outcome:
        name, fates = delivery.headers.get(wire.TYPE), self._fates
        outcome = Outcome(Kind.HANDLED, delivery.id or new_id(), str(name), 1)
        state, ties, message = wire.FRESH, None, None
        try:
            if (state := wire.read_state(delivery.headers)) is not wire.FRESH:
                outcome.attempt = state.attempt
                if state.due is not None and (remaining := state.due / 1000 - clock.now()) > 0:
                    fates.put_back(outcome, delivery, state.but(due=None), Wait(remaining))
                    outcome.kind = Kind.RELEASED
                    return outcome
                ties = self._ties(delivery, state)
            deaths = crashes(delivery, state) if self._is_trial else 0
            body = ties.own_body() if ties else delivery.body
            message = self._decode(delivery, name, body, deaths)
            bus = self._bus(state.bus)
            stamps = read_stamps(delivery.headers, state) + self._received
        except Exception as error:
            is_chained = state.chain is not None
            headers = wire.with_state(delivery.headers, caught(state)) if is_chained else None
            fates.park(outcome, delivery, headers or delivery.headers, {None: error})
        else:
            envelope = Envelope(message, outcome.id, stamps, Status.PENDING, outcome.attempt)
            attempt = Attempt(self._host, in_worker=True, skip=state.skip)
            origin, may_run = fates.origin(delivery)[0], True
            if state is not wire.FRESH or self.source.rate_limit or self._herald or deaths:
                try:
                    envelope = await self._admit(envelope, state, ties, deaths)
                except (Discard, Release, WorkerCrashed) as error:
                    attempt.note_from_middleware(error, bus.handlers_of(envelope, origin))
                    may_run = False
            if may_run:
                await bus.work(envelope, attempt, origin)
            if ties and attempt.amendments:
                delivery, state = _amended(delivery, state, ties, attempt)
            if attempt.errors:
                await fates.follow_up(outcome, delivery, state, envelope, attempt, bus, origin)
            elif attempt.discarded and attempt.was_dropped:
                outcome.kind = Kind.DISCARDED
        if ties:
            park = partial(self._park_unfollowed, outcome, delivery, state, message)
            await ties.end(outcome, park)
        if self._herald:
            outcome.steps.append(partial(self._herald.ended, outcome, message))
        return outcome

    def _ties(self, delivery: Delivery, state: wire.State) -> Ties | None:
        if not (state.batch or state.unique or state.chain is not None):
            return None
        return Ties(self._workshop.engine, self._workshop.tally, self._host, delivery, state)

    def _decode(self, delivery: Delivery, name: object, body: bytes, deaths: int) -> Any:
        if delivery.problem:
            raise UndecodableMessage(delivery.problem)
        if deaths > PARK_AT:  # Even decoding it, or its `on_failure`, kills the worker.
            raise _crashed(deaths)
        if len(body) > (limit := self.source.link.max_body_size):
            raise UndecodableMessage(f"Its {len(body):,} bytes are over max_body_size, {limit:,}.")
        return read_message(self._workshop.catalog, name, body)

    async def _admit(
        self, envelope: Envelope[Any], state: wire.State, ties: Ties | None, deaths: int
    ) -> Envelope[Any]:
        """What comes before the handlers. It raises if they may not run."""
        if deaths == PARK_AT:
            raise _crashed(deaths)
        if state.awaits_store and (storage := self._workshop.engine.ledger.storage).is_set:
            with waiting_for_store():  # Or it would repeat the work before its call to the store.
                await in_thread(storage.store.get, ["probe"])
        if ties:
            envelope = envelope.with_status(Status.PENDING, await ties.admit())
        if limit := self.source.rate_limit:
            await take_turn(limit, "", envelope, self._host, _PATIENCE_FOR_A_LIMIT)
        if self._herald:
            await self._herald.received(envelope)
        return envelope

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
        headers = wire.with_state(delivery.headers, caught(state).but(skip=frozenset(done)))
        self._fates.park(outcome, delivery, headers, {None: error})

    def _bus(self, name: str | None) -> Dispatcher:
        if bus := self._buses.get(name):
            return bus
        # With one bus there is no choice to get wrong, and the sender may be another service.
        if len(set(self._buses.values())) == 1:
            return self._buses[None]
        raise UndecodableMessage(f"It is for the bus {name!r}, which this worker does not have.")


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


def _crashed(times: int) -> WorkerCrashed:
    return WorkerCrashed(
        f"It came back unfinished {times} times, the last few while running alone. It may be "
        "killing its worker, running out of memory, or outlasting the broker's patience."
    )
