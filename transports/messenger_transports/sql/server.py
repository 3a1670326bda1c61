"""What PostgreSQL and MySQL share: a few connections, to the first host that takes writes."""

import selectors
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from messenger.errors import TransportError, TransportUnavailable
from messenger_transports.pool import PING_TIMEOUT, IdleConnections
from messenger_transports.sql.database import CommitUnknown, Dialect, SqlCursor
from messenger_transports.sql.watchdog import watchdog

Host = tuple[str | None, int | None]

# The server's own limit on a statement or a transaction whose caller has gone. Behind a dead link
# it would otherwise keep their locks for hours.
LONGEST_CALL = 30
_CONNECT_TIMEOUT = 4.0
_MOST_CONNECTIONS = 4
_TOO_SLOW = "The database did not answer in time."


class Conflict(TransportUnavailable):
    """The server rolled the transaction back in favour of another."""


class Declined(TransportUnavailable):
    """The server itself said that it would not do it just now."""


class FormatCursor:
    """For drivers that write a parameter as %s."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def begin(self) -> None:
        self.execute("BEGIN")

    def commit(self) -> None:
        self.execute("COMMIT")

    @property
    def rowcount(self) -> int:
        return int(self._cursor.rowcount)

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        self._cursor.execute(statement.replace("?", "%s"), parameters or None)

    def fetchall(self) -> list[Any]:
        return list(self._cursor.fetchall())


class Session:
    """A connection, in autocommit between transactions."""

    def __init__(self, connection: Any, cursor: FormatCursor, link: socket.socket) -> None:
        self.connection = connection
        self.cursor = cursor
        self.link = link
        """Our own handle on its socket, which stays valid whatever the driver does."""
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._selector.register(link, selectors.EVENT_READ)

    def is_alive(self, must_ping: bool) -> bool:
        if self._selector.select(0):  # A server speaks unasked only to say goodbye.
            return False
        if must_ping:
            watchdog.watch(self.link, monotonic() + PING_TIMEOUT)
            try:
                self.cursor.execute("SELECT 1")
            except Exception:
                return False
        return True

    def close(self) -> None:
        """Which rolls back."""
        watchdog.forget(self.link)
        with suppress(Exception):
            self.connection.close()
        self.link.close()


class ServerDatabase(ABC):
    dialect: Dialect
    driver_error: type[Exception]
    has_returning = True
    is_pooled = False

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = list(hosts)
        self.has_failover = len(hosts) > 1
        self.losses = 0
        """How often a connection has failed."""
        self._idle = IdleConnections(Session.is_alive, Session.close)
        self._turns: SimpleQueue[None] = SimpleQueue()  # A semaphore, at a tenth of the cost.
        for _ in range(_MOST_CONNECTIONS):
            self._turns.put(None)

    @abstractmethod
    def connect(self, host: Host, timeout: float) -> Session:
        """With `has_failover`, a server that takes no writes is refused."""

    @abstractmethod
    def translate(self, error: Exception) -> TransportError: ...

    def transact[T](
        self, work: Callable[[SqlCursor], T], timeout: float, *, writes: bool, alone: bool = False
    ) -> T:
        deadline = monotonic() + timeout
        try:
            self._turns.get(timeout=timeout * 2 / 3)  # The rest may be needed to connect.
        except Empty:
            raise TransportUnavailable(_TOO_SLOW) from None
        try:
            while True:
                idle = self._idle.take()
                session = idle or self.open(deadline)
                try:
                    return self._transact_once(session, work, deadline, writes, alone)
                except CommitUnknown:
                    raise
                except TransportUnavailable as error:
                    # Nothing was committed, and the server may have dropped an idle connection.
                    if not (idle or isinstance(error, Conflict)) or monotonic() >= deadline:
                        raise
        finally:
            self._turns.put(None)

    def open(self, deadline: float) -> Session:
        failure: TransportError = TransportUnavailable(_TOO_SLOW)
        hosts = self._hosts
        for tried, host in enumerate(hosts):
            if (remaining := deadline - monotonic()) <= 0:
                break
            try:
                return self.connect(
                    host, min(remaining / min(len(hosts) - tried, 2), _CONNECT_TIMEOUT)
                )
            except (self.driver_error, OSError) as error:
                failure = self.translate(error)
            if not isinstance(failure, TransportUnavailable):
                break
            self._hosts = [*hosts[tried + 1 :], *hosts[: tried + 1]]
        raise failure

    def close(self) -> None:
        self._idle.clear()

    def _transact_once[T](
        self,
        session: Session,
        work: Callable[[SqlCursor], T],
        deadline: float,
        writes: bool,
        alone: bool,
    ) -> T:
        cursor, is_committing = session.cursor, False
        watchdog.watch(session.link, deadline)
        try:
            _check(deadline)
            if alone or not writes:
                is_committing = writes
                result = work(cursor)
            else:
                cursor.begin()
                result = work(cursor)
                _check(deadline)  # Its caller has given up, and may have sent it again.
                is_committing = True
                cursor.commit()
        except BaseException as error:
            session.close()
            if not isinstance(error, self.driver_error):
                raise
            raise self._explain(error, is_committing, deadline) from None
        watchdog.forget(session.link)
        self._idle.keep(session)
        return result

    def _explain(self, error: Exception, was_committing: bool, deadline: float) -> TransportError:
        translated = self.translate(error)
        if not isinstance(translated, TransportUnavailable) or isinstance(translated, Conflict):
            return translated
        self._idle.clear()
        self.losses += 1
        if isinstance(translated, Declined):
            return translated
        text = _TOO_SLOW if monotonic() >= deadline else str(translated)
        return CommitUnknown(text) if was_committing else TransportUnavailable(text)


def _check(deadline: float) -> None:
    if monotonic() >= deadline:
        raise TransportUnavailable(_TOO_SLOW)
