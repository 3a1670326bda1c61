"""SQLAlchemy's sessions and connections, as what `transaction=` and `after_commit=` take."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Pool, event
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import await_only

from messenger.envelope import Status
from messenger.errors import ConfigurationError, RoutingError
from messenger.loops import in_thread, run_blocking
from messenger.outbox.database import Cursor
from messenger.outbox.tables import Outbox, fetch, shorten_delays
from messenger.outbox.transaction import Transaction
from messenger.plans import Holder, Plan

Launch = Callable[[Plan], Any]

TRANSACTIONAL = "messenger.transactional"
"""In a session's `info`: its commit only ends a savepoint, in the database of this outbox."""
_WAITING = "messenger.after_commit"

_same_database: WeakKeyDictionary[Pool, Outbox] = WeakKeyDictionary()
_doubling: WeakSet[Connection] = WeakSet()


class _Cursor:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def rowcount(self) -> int:
        return self._result.rowcount

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        statement = _in_style(statement, self._connection.dialect.paramstyle)
        self._result = self._connection.exec_driver_sql(statement, tuple(parameters))

    def fetchall(self) -> list[Any]:
        return list(self._result)


def _in_style(statement: str, style: str) -> str:
    if style != "numeric_dollar":
        return statement if style == "qmark" else statement.replace("?", "%s")
    first, *rest = statement.split("?")
    return first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))


class SessionOrConnection(Transaction):
    def __init__(self, outbox: Outbox, given: Any, session: Any = None) -> None:
        super().__init__(outbox)
        self.owner = given
        self.to_join = session or given
        """For a handler that runs inline: a session, if there is one, has changes to flush."""
        self.is_async = _is_async(given)

    def run[T](self, work: Callable[[Cursor], T]) -> T:
        return self._run_on(self.owner, work)

    async def arun[T](self, work: Callable[[Cursor], T]) -> T:
        if not self.is_async:
            return await super().arun(work)
        result: T = await self.owner.run_sync(self._run_on, work)
        return result

    def _run_on[T](self, given: Session | Connection, work: Callable[[Cursor], T]) -> T:
        connection = _connection_of(given) if isinstance(given, Session) else given
        if _same_database.get(connection.engine.pool) is not self.outbox:
            self._check(connection)
            _same_database[connection.engine.pool] = self.outbox
        if self.outbox.database.kind == "sqlite":
            _keep_from_committing_early(connection)
        return work(_Cursor(connection))

    def _check(self, connection: Connection) -> None:
        """By asking both, as one server has many addresses."""
        outbox, cursor = self.outbox, _Cursor(connection)
        where = connection.engine.url.set(query={})
        if connection.dialect.name.replace("mariadb", "mysql") == outbox.database.kind:
            if not fetch(cursor, outbox.dialect.has_tables)[0][0]:
                raise ConfigurationError(
                    f"This transaction is on {where}, which has no outbox tables. Make sure that "
                    "`outbox:` names that database, and run `messenger setup`."
                )
            ours = await_only(in_thread(outbox.identity)) if self.is_async else outbox.identity()
            if fetch(cursor, outbox.dialect.identity) == ours:
                return
        raise ConfigurationError(
            f"This transaction is on {where}, and `outbox:` names another database, so no relay "
            "would find the message. Make them the same."
        )


def _connection_of(session: Session) -> Connection:
    try:
        return session.connection()
    except UnboundExecutionError:
        raise RoutingError(
            "This session has no one `bind`. Give transaction= its connection to the outbox's "
            "database, as in session.connection({'mapper': Order})."
        ) from None


def _keep_from_committing_early(connection: Connection) -> None:
    """Python's `sqlite3` sends no BEGIN before a savepoint, and then to release that commits."""
    begins_late = getattr(connection.connection, "isolation_level", None) is not None
    if begins_late and connection.in_nested_transaction() and connection not in _doubling:
        _doubling.add(connection)
        event.listen(connection, "release_savepoint", _release_a_double)


def _release_a_double(connection: Connection, name: str, _: object) -> None:
    """SQLite releases the newer of the two, and the older stays until the transaction ends."""
    connection.exec_driver_sql(f"SAVEPOINT {name}")


class _AfterCommit:
    """What one session has yet to send, by the transaction or savepoint that it belongs to."""

    def __init__(self, session: Session, is_async: bool) -> None:
        self._is_async = is_async
        self._waiting: dict[SessionTransaction, list[Callable[[], Any]]] = {}
        self._committed: SessionTransaction | None = None
        event.listen(session, "after_commit", self._note_commit)
        event.listen(session, "after_transaction_end", self._end)

    def add(self, session: Session, send: Callable[[], Any]) -> None:
        self._waiting.setdefault(_innermost(session) or session.begin(), []).append(send)

    def _note_commit(self, session: Session) -> None:
        self._committed = _innermost(session)

    def _end(self, session: Session, ended: SessionTransaction) -> None:
        """Only by now can an error be raised and leave the session fit for use."""
        sends = self._waiting.pop(ended, [])
        if ended is not self._committed:
            return
        self._committed = None
        if ended.parent:
            self._waiting.setdefault(_innermost(session) or ended.parent, []).extend(sends)
        elif sends:
            (await_only if self._is_async else run_blocking)(_send_all(sends))


async def _send_all(sends: list[Callable[[], Any]]) -> None:
    results = await asyncio.gather(*(send() for send in sends), return_exceptions=True)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        errors[0].add_note(
            f"The transaction has committed, but {len(errors):,} of its {len(sends):,} messages "
            "may not have been sent."
        )
        raise errors[0]


class UntilCommit:
    status = Status.AWAITING_COMMIT
    holds_inline = False

    def __init__(self, given: Any, launch: Launch) -> None:
        self.to_join = given
        self.is_async = _is_async(given)
        self._session: Session = given.sync_session if self.is_async else given
        self._launch = launch

    async def hold(self, plan: Plan) -> None:
        session, held_at = self._session, monotonic()

        def send() -> Any:
            shorten_delays(plan, monotonic() - held_at)
            return self._launch(plan)

        if _WAITING not in session.info:
            session.info[_WAITING] = _AfterCommit(session, self.is_async)
        session.info[_WAITING].add(session, send)


def in_transaction(given: object, outbox: Outbox, is_blocking: bool) -> Holder:
    return SessionOrConnection(outbox, _checked("transaction", given, is_blocking))


def until_commit(given: object, launch: Launch, is_blocking: bool) -> Holder:
    session = _checked("after_commit", given, is_blocking)
    if not isinstance(getattr(session, "sync_session", session), Session):
        raise RoutingError(
            "A connection does not tell anyone once it has committed, so after_commit= takes "
            "only a session. Use transaction=."
        )
    if TRANSACTIONAL in session.info:
        return SessionOrConnection(session.info[TRANSACTIONAL], session)
    return UntilCommit(session, launch)


def _checked(option: str, given: Any, is_blocking: bool) -> Any:
    if hasattr(given, "session_factory") and hasattr(given, "registry"):  # A scoped session.
        given = given()
    if not (isinstance(given, Session | Connection) or _is_async(given)):
        raise RoutingError(
            f"{option}= takes a SQLAlchemy session or connection, not {type(given).__name__}."
        )
    if is_blocking and _is_async(given):
        raise RoutingError(f"With {type(given).__name__}, write `await bus.adispatch(...)`.")
    return given


def _is_async(given: object) -> bool:
    # Not isinstance(): importing those classes needs greenlet.
    return hasattr(given, "sync_session") or hasattr(given, "sync_connection")


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()
