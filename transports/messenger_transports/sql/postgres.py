"""`postgresql://`, on psycopg. Behind a pooler it keeps no state in the session."""

import socket
from time import monotonic
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg import errors

from messenger.errors import TransportError, TransportUnavailable
from messenger.transport import TransportConfig
from messenger_transports.sql.database import Dialect, MissingTable
from messenger_transports.sql.server import (
    LONGEST_CALL,
    Conflict,
    Declined,
    FormatCursor,
    Host,
    ServerDatabase,
    Session,
)
from messenger_transports.sql.transport import SqlOptions, SqlTransport
from messenger_transports.sql.watchdog import watchdog

_OLDEST_VERSION = 10
# A plan that was prepared while a table was empty must still be good when it is full.
_SESSION_SETTINGS = (
    "SET enable_seqscan = off; SET enable_bitmapscan = off; "
    "SET default_transaction_isolation = 'read committed'; "
    f"SET statement_timeout = '{LONGEST_CALL}s'"
)


class PostgresOptions(SqlOptions):
    host: str | None = None
    """A folder here is where the server's socket is."""
    sslmode: str | None = None
    sslrootcert: str | None = None
    sslcert: str | None = None
    sslkey: str | None = None
    channel_binding: str | None = None
    application_name: str = "messenger"
    options: str | None = None


class PostgresTransport(SqlTransport):
    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(PostgresOptions)
        super().__init__(config, options, PostgresDatabase(config, options), is_server=True)


class PostgresDatabase(ServerDatabase):
    driver_error = psycopg.Error
    begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '{LONGEST_CALL}s'"
    dialect = Dialect(
        now="floor(extract(epoch FROM statement_timestamp()) * 1000)::bigint",
        lock_rows="FOR UPDATE SKIP LOCKED",
        # Not LISTEN: a pooler breaks it in silence, and NOTIFY serializes the cluster's commits.
        poll_interval=0.025,
        # IF NOT EXISTS does not stop two sessions from both trying.
        before_create="SELECT pg_advisory_xact_lock(hashtext('messenger_schema'))",
        create=(
            """CREATE TABLE IF NOT EXISTS {table} (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue TEXT NOT NULL,
    available_at BIGINT NOT NULL DEFAULT 0,
    leased_until BIGINT NOT NULL DEFAULT 0,
    lease_token TEXT NOT NULL DEFAULT '',
    message_id TEXT,
    headers TEXT NOT NULL,
    body BYTEA NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_analyze_scale_factor = 0.05)""",
            "CREATE INDEX IF NOT EXISTS {table}_order ON {table} (queue, available_at, id)",
        ),
        unless_present="ON CONFLICT DO NOTHING",
    )

    def __init__(self, config: TransportConfig, options: PostgresOptions) -> None:
        dsn = config.dsn
        hosts = [(dsn.host or options.host, dsn.port), *dsn.other_hosts]
        super().__init__(hosts)
        files = options.model_dump(include={"sslrootcert", "sslcert", "sslkey"}, exclude_none=True)
        self._settings: dict[str, Any] = {
            "target_session_attrs": "read-write" if self.has_failover else None,
            "user": dsn.user,
            "password": dsn.password,
            "dbname": unquote(dsn.path.strip("/")) or None,
            **options.model_dump(
                include={"sslmode", "channel_binding", "application_name", "options"}
            ),
            **{key: v if v == "system" else str(config.root / v) for key, v in files.items()},
        }
        self._name = "PostgreSQL at " + ",".join(
            f"{host or 'its socket'}:{port or 5432}" for host, port in hosts
        )

    def connect(self, host: Host, timeout: float) -> Session:
        deadline = monotonic() + timeout
        connection = psycopg.connect(
            **self._settings,
            host=host[0],
            port=host[1],
            autocommit=True,
            prepare_threshold=None,
            client_encoding="UTF8",
            connect_timeout=max(int(timeout), 2),
            keepalives_idle=10,
            tcp_user_timeout=LONGEST_CALL * 1000,
        )
        link = socket.socket(fileno=socket.dup(connection.fileno()))
        session = Session(connection, FormatCursor(connection.cursor()), link)
        watchdog.watch(link, deadline)
        try:
            self._prepare(connection)
        except BaseException:
            session.close()
            raise
        return session

    def _prepare(self, connection: psycopg.Connection[Any]) -> None:
        if (version := connection.info.server_version // 10_000) < _OLDEST_VERSION:
            raise TransportError(f"{self._name} is version {version}. Messenger needs 10 or later.")
        # A pooler makes up the process id that it greets us with.
        [(process,)] = connection.execute("SELECT pg_backend_pid()")
        if process == connection.info.backend_pid:
            connection.execute(_SESSION_SETTINGS)
            connection.prepare_threshold = 2

    def translate(self, error: Exception) -> TransportError:
        text = str(error).splitlines()[0].rstrip(".")
        if isinstance(error, errors.UndefinedTable):
            return MissingTable(f"{self._name} says: {text}. Run `messenger setup` to create it.")
        if isinstance(error, errors.DeadlockDetected | errors.SerializationFailure):
            return Conflict(f"{self._name} says: {text}.")
        if isinstance(error, errors.ReadOnlySqlTransaction | errors.LockNotAvailable):
            return Declined(f"{self._name} cannot take writes just now: {text}.")
        is_final = any(words in text for words in ("authentication failed", "does not exist"))
        if isinstance(error, psycopg.OperationalError | OSError) and not is_final:
            return TransportUnavailable(f"Cannot reach {self._name}: {text}.")
        return TransportError(f"{self._name} refused: {text}.")
