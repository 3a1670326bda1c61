"""Making a dispatch part of the Django transaction that it happens in."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from asgiref.sync import AsyncToSync, sync_to_async
from django.db import connections
from django.db.transaction import atomic, mark_for_rollback_on_error

from messenger.bulk import BulkHolder
from messenger.contrib.django.connections import is_in_a_loop, keeping_connections
from messenger.contrib.django.database import DjangoDatabase, QuestionMarkCursor
from messenger.contrib.transactions import BaseTransactional
from messenger.envelope import Status
from messenger.errors import ConfigurationError
from messenger.handlers.injection import Values
from messenger.loops import has_blocking_caller, on_caller, run_blocking, run_without_loop
from messenger.outbox.database import Cursor
from messenger.outbox.tables import Outbox, first_sends
from messenger.outbox.transaction import Transaction
from messenger.plans import Holder, Plan
from messenger.wiring.application import Application

# A running loop cannot see the connections of the blocking code that started it.
_callers_is_open = ContextVar("messenger.django", default=False)


class Transactions(BulkHolder):
    """The transactions that are open on a thread, as the holder of what it dispatches."""

    status = Status.AWAITING_COMMIT
    holds_inline = False

    def __init__(self, application: Application, alias: str) -> None:
        """`alias` names the outbox's database."""
        self._alias = alias
        self._application = application

    @classmethod
    def if_open(cls, application: Application, alias: str) -> Holder | None:
        is_open = _callers_is_open.get() if is_in_a_loop() else _in_transaction()
        return cls(application, alias) if is_open else None

    async def hold_all(self, plans: list[Plan]) -> None:
        await _on_callers_thread(partial(self._place, plans))

    def _place(self, plans: list[Plan]) -> None:
        outbox, links = self._application.outbox, self._application.links
        open_ones, rows = _in_transaction(), []
        for plan in plans:
            is_queued = any(name in links for send in first_sends(plan) for name in send.transports)
            if outbox and is_queued and (self._alias in open_ones or not open_ones):
                rows.append(plan)
            elif open_ones:
                connections[open_ones[0]].on_commit(partial(self._place, [plan]))
            else:
                with keeping_connections():
                    run_blocking(self._application.code.engine.launch(plan))
        if outbox and rows:
            run_without_loop(_Atomic(outbox, self._alias).hold_all(rows))


class Transactional(BaseTransactional):
    """Handler middleware: `atomic()` on the outbox's database, with the inbox and follow-ons."""

    @contextmanager
    def begin(self, outbox: Outbox, values: Values) -> Iterator[Transaction]:
        if not isinstance(database := outbox.database, DjangoDatabase):
            raise ConfigurationError(
                "This Transactional needs the bus of messenger.contrib.django."
            )
        with atomic(database.alias):
            yield _Atomic(outbox, database.alias)


class _Atomic(Transaction):
    def __init__(self, outbox: Outbox, alias: str) -> None:
        super().__init__(outbox)
        self.owner = connections[alias]

    def run[T](self, work: Callable[[Cursor], T]) -> T:
        """An error is Django's own, and spoils the transaction as a failed `save()` would."""
        with mark_for_rollback_on_error(self.owner.alias), self.owner.cursor() as cursor:
            return work(QuestionMarkCursor(cursor))


@asynccontextmanager
async def in_callers_transaction() -> AsyncIterator[None]:
    """Lets a dispatch under `async_to_sync`, or from an inline handler, find its `atomic()`."""
    token = _callers_is_open.set(bool(await _on_callers_thread(_in_transaction)))
    try:
        yield
    finally:
        _callers_is_open.reset(token)


def _in_transaction() -> list[str]:
    return [each.alias for each in connections.all(initialized_only=True) if _is_open(each)]


def _is_open(connection: Any) -> bool:
    if connection.in_atomic_block:  # Those of `TestCase` never commit, so they do not count.
        return not all(block._from_testcase for block in connection.atomic_blocks)
    return connection.connection is not None and not connection.autocommit


async def _on_callers_thread[T](function: Callable[[], T]) -> T:
    if getattr(AsyncToSync.executors, "current", None) and not has_blocking_caller():
        return await sync_to_async(function)()
    return await on_caller(function)
