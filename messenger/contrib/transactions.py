"""The transaction middleware, whichever framework has the transaction."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from messenger import plans
from messenger.bus import Bus
from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope, being_handled
from messenger.errors import ConfigurationError
from messenger.handlers.context import Context
from messenger.handlers.enclosure import AlreadyHandled, Enclosure, Scope, Subject
from messenger.handlers.injection import Values
from messenger.loops import run_blocking
from messenger.outbox.database import Cursor
from messenger.outbox.tables import Outbox
from messenger.outbox.transaction import Transaction
from messenger.plans import Plan
from messenger.stamps import BatchStamp, HoldStamp
from messenger.steps import Addition, Amendment
from messenger.units import to_seconds
from messenger.workflows.planner import Planner

Envelopes = list[Envelope[Any]]


class BaseTransactional(Enclosure):
    """One transaction holds the handler's writes, its mark in the inbox and its follow-ons."""

    def __init__(self, *, inbox: bool = True, keep: float | timedelta = timedelta(days=7)) -> None:
        self._keep = to_seconds(keep) if inbox else 0
        if inbox and not self._keep:
            raise ConfigurationError("With keep=0 the inbox would remember nothing")

    @abstractmethod
    def begin(self, outbox: Outbox, values: Values) -> AbstractContextManager[Transaction]:
        """Commits unless there is an error. It adds what it `provides` to the values."""

    def abegin(self, outbox: Outbox, values: Values) -> AbstractAsyncContextManager[Transaction]:
        raise NotImplementedError

    def provides(self, handler: str, is_async: bool) -> tuple[type, ...]:
        if is_async:
            raise ConfigurationError(
                f"this transaction is a blocking one, so {handler} cannot be `async def`"
            )
        return ()

    def bind(self, subject: Subject, is_async: bool, given: Mapping[object, Any]) -> Scope:
        outbox = given[Bus].application.require_outbox(f"Transactional on {subject.name}")
        if subject.takes_list and self._keep:
            raise ConfigurationError(
                f"{subject.name} takes many messages, and the inbox is about one. Give it a "
                "Transactional of its own, with inbox=False"
            )
        enter = partial(self._aenter if is_async else self._enter, outbox, subject.name)
        return Scope(enter, self.provides(subject.name, is_async), is_async)

    @contextmanager
    def _enter(self, outbox: Outbox, handler: str, values: Values) -> Iterator[None]:
        mark = self._mark(outbox, handler)
        with self.begin(outbox, values) as transaction:
            transaction.run(partial(self._admit, outbox, mark, values))
            yield
            follow_ons, additions = _dispatched(values, transaction)
            for envelope in follow_ons:
                _dispatcher(values).dispatch(envelope)
            if additions:
                run_blocking(_add(additions, transaction, mark, values))

    @asynccontextmanager
    async def _aenter(self, outbox: Outbox, handler: str, values: Values) -> AsyncIterator[None]:
        mark = self._mark(outbox, handler)
        async with self.abegin(outbox, values) as transaction:
            await transaction.arun(partial(self._admit, outbox, mark, values))
            yield
            follow_ons, additions = _dispatched(values, transaction)
            for envelope in follow_ons:
                await _dispatcher(values).start(envelope)
            if additions:
                await _add(additions, transaction, mark, values)

    def _mark(self, outbox: Outbox, handler: str) -> str | None:
        envelope = being_handled.get()
        return outbox.mark_for(handler, envelope.id) if envelope and self._keep else None

    def _admit(self, outbox: Outbox, mark: str | None, values: Values, cursor: Cursor) -> None:
        """First, so that a second delivery at the same time waits to see how the first ends."""
        if mark is None:
            outbox.begin_writing(cursor)
        elif not outbox.admit(cursor, mark, self._keep):
            if Context in values and (noted := outbox.additions(cursor, mark)):
                _hand_on(plans.load(list[_Added], noted), values[Context])
            raise AlreadyHandled


@dataclass(frozen=True)
class _Added:
    """Steps for a handler's chain, or members for its batch."""

    id: str
    parts: list[Plan]
    to: Literal["start", "end", "batch"]


def _dispatched(values: Values, transaction: Transaction) -> tuple[Envelopes, Envelopes]:
    """The follow-ons, and apart from them the additions to its chain or batch."""
    follow_ons, additions = [], []
    for envelope in values[Context].take() if Context in values else ():
        if isinstance(envelope.message, Addition | Amendment):
            additions.append(envelope)
        else:
            follow_ons.append(envelope.with_stamps(HoldStamp(holder=transaction)))
    return follow_ons, additions


async def _add(
    additions: Envelopes, transaction: Transaction, mark: str | None, values: Values
) -> None:
    """Only the worker can make them, after the commit. The mark keeps them for a redelivery."""
    added = [await _plan(envelope, values) for envelope in additions]
    if mark:
        noted = plans.dump(list[_Added], added)
        await transaction.arun(
            lambda cursor: transaction.outbox.note_additions(cursor, mark, noted)
        )
    _hand_on(added, values[Context])


async def _plan(envelope: Envelope[Any], values: Values) -> _Added:
    application, message = values[Bus].application, envelope.message
    check = application.outlets.check_followable
    planner = Planner(_dispatcher(values), application.storage, check, envelope)
    if isinstance(message, Amendment):
        steps = await planner.steps(message.steps)
        return _Added(envelope.id, steps, "start" if message.at_front else "end")
    members = [plan async for chunk in planner.chunks(message.members) for plan in chunk]
    return _Added(envelope.id, members, "batch")


def _hand_on(added: list[_Added], context: Context) -> None:
    for each in added:
        if each.to != "batch":
            if context.chain:
                context.dispatch(Amendment(each.parts, at_front=each.to == "start"), id=each.id)
        elif stamp := context.envelope.last(BatchStamp):
            context.dispatch(Addition(stamp.batch.id, each.parts, stamp.member), id=each.id)


def _dispatcher(values: Values) -> Dispatcher:
    bus: Bus = values[Bus]
    return bus.application.code.dispatchers[bus.name]
