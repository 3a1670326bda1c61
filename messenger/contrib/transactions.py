"""The transaction middleware, whichever framework has the transaction."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from datetime import timedelta
from functools import partial
from typing import Any

from messenger.bus import Bus
from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope, being_handled
from messenger.errors import ConfigurationError
from messenger.handlers.context import Context
from messenger.handlers.enclosure import AlreadyHandled, Enclosure, Scope, Subject
from messenger.handlers.injection import Values
from messenger.handlers.signals import Unrecoverable
from messenger.outbox.database import Cursor
from messenger.outbox.tables import Outbox
from messenger.outbox.transaction import Transaction
from messenger.stamps import HoldStamp
from messenger.steps import Addition, Amendment
from messenger.units import to_seconds


class BaseTransactional(Enclosure):
    """One transaction holds the handler's writes, its mark in the inbox and its follow-ons."""

    def __init__(self, *, inbox: bool = True, keep: float | timedelta = timedelta(days=7)) -> None:
        self._keep = to_seconds(keep) if inbox else None
        if self._keep == 0:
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
        with self.begin(outbox, values) as transaction:
            transaction.run(partial(self._admit, outbox, handler, being_handled.get()))
            yield
            for envelope in _follow_ons(values, transaction):
                _dispatcher(values).dispatch(envelope)

    @asynccontextmanager
    async def _aenter(self, outbox: Outbox, handler: str, values: Values) -> AsyncIterator[None]:
        async with self.abegin(outbox, values) as transaction:
            await transaction.arun(partial(self._admit, outbox, handler, being_handled.get()))
            yield
            for envelope in _follow_ons(values, transaction):
                await _dispatcher(values).start(envelope)

    def _admit(
        self, outbox: Outbox, handler: str, envelope: Envelope[Any] | None, cursor: Cursor
    ) -> None:
        """First, so that a second delivery at the same time waits to see how the first ends."""
        if self._keep is None or envelope is None:
            outbox.begin_writing(cursor)
        elif not outbox.admit(cursor, handler, envelope.id, self._keep):
            raise AlreadyHandled


def _follow_ons(values: Values, transaction: Transaction) -> list[Envelope[Any]]:
    envelopes = values[Context].close() if Context in values else []
    if any(isinstance(envelope.message, Addition | Amendment) for envelope in envelopes):
        raise Unrecoverable(
            "A Transactional handler cannot add to its chain or batch, as that could not be part "
            "of its transaction. Dispatch a Chain or a Batch of its own with context.dispatch."
        )
    return [envelope.with_stamps(HoldStamp(holder=transaction)) for envelope in envelopes]


def _dispatcher(values: Values) -> Dispatcher:
    bus: Bus = values[Bus]
    return bus.application.code.dispatchers[bus.name]
