"""`sqlite:///`: a durable queue in one file, shared by any number of processes on one machine."""

import os
import re
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from time import monotonic
from urllib.parse import unquote
from weakref import WeakSet

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from messenger.errors import TransportError, TransportUnavailable
from messenger.transport import TransportConfig
from messenger_transports.sql.database import Dialect, MissingTable, SqlCursor
from messenger_transports.sql.transport import SqlOptions, SqlTransport

_DIALECT = Dialect(
    now="CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
    lock_rows="",
    unless_present="ON CONFLICT DO NOTHING",
    create=(
        # AUTOINCREMENT, or a late ack could name a new row that has reused the id.
        """CREATE TABLE IF NOT EXISTS {table} (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            queue TEXT NOT NULL,
            available_at INTEGER NOT NULL DEFAULT 0,
            leased_until INTEGER NOT NULL DEFAULT 0,
            lease_token TEXT NOT NULL DEFAULT '',
            message_id TEXT,
            headers TEXT NOT NULL,
            body BLOB NOT NULL
        )""",
        "CREATE INDEX IF NOT EXISTS {table}_order ON {table} (queue, available_at, id)",
    ),
)

# Before this version, a write that meets another connection's checkpoint can corrupt the file.
_WAL_RACE_FIXED_IN = (3, 51, 3)

_databases: WeakSet[SqliteDatabase] = WeakSet()


class SqliteTransport(SqlTransport):
    def __init__(self, config: TransportConfig) -> None:
        super().__init__(
            config, config.parse(SqlOptions), SqliteDatabase(database_file(config)), is_server=False
        )


def database_file(config: TransportConfig) -> Path:
    path = unquote(config.dsn.path).removeprefix("/")
    if path == ":memory:":
        raise config.error("no other process could read this queue; use in-memory://", "dsn")
    if config.dsn.host or not path:
        raise config.error(
            "write sqlite:///relative/file.db, or sqlite:////absolute/file.db with four slashes",
            "dsn",
        )
    return config.root / Path(path).expanduser()


class SqliteDatabase:
    dialect = _DIALECT
    has_returning = sqlite3.sqlite_version_info >= (3, 35)

    def __init__(self, file: Path) -> None:
        self._file = str(file)  # A Path is slow to look up.
        self._lock = threading.Lock()
        self._connections: dict[str, tuple[sqlite3.Connection, int]] = {}
        _databases.add(self)

    def transact[T](
        self, work: Callable[[SqlCursor], T], timeout: float, *, writes: bool, alone: bool = False
    ) -> T:
        deadline = monotonic() + timeout
        if not self._lock.acquire(timeout=timeout):
            raise self._busy()
        try:
            if not writes:
                with closing(self._connect(self._file, deadline).cursor()) as cursor:
                    return work(cursor)
            with self._writing_alone(deadline), self._connect(self._file, deadline) as connection:
                # Upgrading a read to a write fails at once if it is busy, without waiting.
                return work(connection.execute("BEGIN IMMEDIATE"))
        except (sqlite3.Error, OSError) as error:
            raise self._translate(error) from None
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    @contextmanager
    def closed_for_fork(self) -> Iterator[None]:
        """A child that inherits an open connection believes in locks that it does not hold."""
        with self._lock:
            self._disconnect()
            yield

    @contextmanager
    def _writing_alone(self, deadline: float) -> Iterator[None]:
        """A commit may checkpoint after letting go of the write lock, so hold a second one."""
        if sqlite3.sqlite_version_info >= _WAL_RACE_FIXED_IN:
            yield
            return
        mutex = self._connect(f"{self._file}-lock", deadline)
        mutex.execute("BEGIN IMMEDIATE")
        try:
            yield
        finally:
            mutex.rollback()

    def _connect(self, file: str, deadline: float) -> sqlite3.Connection:
        patience = max(1, int((deadline - monotonic()) * 10)) * 100
        connection, previous = self._connections.get(file) or (self._open(file, patience / 1000), 0)
        if patience != previous:
            connection.execute(f"PRAGMA busy_timeout = {patience}")
            self._connections[file] = connection, patience
        return connection

    def _open(self, file: str, timeout: float) -> sqlite3.Connection:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(
            file, timeout=timeout, isolation_level=None, check_same_thread=False
        )
        connection.text_factory = lambda text: text.decode(errors="backslashreplace")
        connection.create_function("regexp", 2, _regexp, deterministic=True)
        journal = "WAL" if file == self._file else "OFF"
        # Switching to WAL reports "busy" without waiting, when two processes start together.
        for attempt in Retrying(
            retry=retry_if_exception(_is_busy),
            wait=wait_fixed(0.01),
            stop=stop_after_delay(timeout),
            reraise=True,
        ):
            with attempt:
                connection.execute(f"PRAGMA journal_mode = {journal}")
        connection.execute("PRAGMA synchronous = FULL")
        return connection

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.popitem()[1][0].close()

    def _busy(self) -> TransportUnavailable:
        return TransportUnavailable(f"{self._file} stayed locked by another writer for too long.")

    def _translate(self, error: Exception) -> TransportError:
        if _is_busy(error):
            return self._busy()
        if "no such table" in str(error):
            return MissingTable(f"{self._file} has {error}. Run `messenger setup` to create it.")
        return TransportError(f"Cannot use the SQLite file {self._file}: {error}.")


def _regexp(pattern: str, body: object) -> bool:
    return not isinstance(body, bytes) or bool(re.search(pattern.encode(), body.lower()))


def _is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (
        sqlite3.SQLITE_BUSY,
        sqlite3.SQLITE_LOCKED,
    )


_forking = ExitStack()


def _before_fork() -> None:
    _one_fork_at_a_time.acquire()
    _forking.callback(_one_fork_at_a_time.release)
    for database in list(_databases):
        _forking.enter_context(database.closed_for_fork())


def _after_fork() -> None:
    _forking.pop_all().close()


_one_fork_at_a_time = threading.Lock()
if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
