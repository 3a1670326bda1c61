"""What PostgreSQL and MySQL share: one connection, opened again when it is lost."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from messenger.errors import TransportError, TransportUnavailable
from messenger_transports.sql.database import CommitUnknown, Dialect, SqlCursor

T = TypeVar("T")

# A call that its caller has given up on still holds the connection, until this ends it.
LONGEST_CALL = 30
CONNECT_TIMEOUT = 5


class Conflict(TransportUnavailable):
    """The server rolled the transaction back in favour of another."""


def _check(deadline: float) -> None:
    if monotonic() >= deadline:
        raise TransportUnavailable("The database did not answer in time.")


class FormatCursor:
    """For drivers that write a parameter as %s."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    @property
    def rowcount(self) -> int:
        return int(self._cursor.rowcount)

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        self._cursor.execute(statement.replace("?", "%s"), parameters or None)

    def fetchall(self) -> list[Any]:
        return list(self._cursor.fetchall())


class ServerDatabase(ABC):
    """Used from one thread at a time. The connection is in autocommit between transactions."""

    dialect: Dialect
    driver_error: type[Exception]
    begin = "BEGIN"

    def __init__(self) -> None:
        self._connection: Any = None

    @abstractmethod
    def connect(self) -> Any: ...

    @abstractmethod
    def translate(self, error: Exception) -> TransportError: ...

    def cursor(self, connection: Any) -> SqlCursor:
        return FormatCursor(connection.cursor())

    def transact(self, work: Callable[[SqlCursor], T], timeout: float, *, writes: bool) -> T:
        # Nothing was committed, and the server may merely have dropped a connection that was idle.
        may_be_stale = self._connection is not None
        deadline = monotonic() + timeout
        for _ in range(3):
            try:
                return self._transact_once(work, writes, deadline)
            except CommitUnknown:
                raise
            except TransportUnavailable as error:
                if not (may_be_stale or isinstance(error, Conflict)):
                    raise
                may_be_stale = False
        return self._transact_once(work, writes, deadline)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(self.driver_error):
                connection.close()

    def _transact_once(self, work: Callable[[SqlCursor], T], writes: bool, deadline: float) -> T:
        is_committing = False
        try:
            _check(deadline)
            self._connection = self._connection or self.connect()
            cursor = self.cursor(self._connection)
            if not writes:
                return work(cursor)
            cursor.execute(self.begin)
            result = work(cursor)
            _check(deadline)  # Its caller has given up, and may have sent it again.
            is_committing = True
            cursor.execute("COMMIT")
            return result
        except Exception as error:
            self.close()  # Which rolls back.
            if not isinstance(error, self.driver_error):
                raise
            translated = self.translate(error)
            raise (CommitUnknown(str(translated)) if is_committing else translated) from None
