"""`postgresql://`, on psycopg. Behind a pooler it keeps no state in the session."""

import asyncio
import socket
from collections.abc import Sequence
from operator import itemgetter
from secrets import token_hex
from time import monotonic
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg import errors
from pydantic_core import to_json

from messenger.errors import TransportError, TransportUnavailable
from messenger.transport import Delivery, Packet, TransportConfig
from messenger_transports.sql.database import Dialect, MissingTable, SqlCursor
from messenger_transports.sql.listener import Listener, announcement
from messenger_transports.sql.server import (
    LONGEST_CALL,
    Conflict,
    Declined,
    FormatCursor,
    Host,
    ServerDatabase,
    Session,
)
from messenger_transports.sql.table import QueueTable, Row, delivery_of
from messenger_transports.sql.transport import SqlOptions, SqlTransport
from messenger_transports.sql.watchdog import watchdog

_OLDEST_VERSION = 10
_TIMEOUTS = [
    f"{name}_timeout = '{LONGEST_CALL}s'" for name in ("statement", "idle_in_transaction_session")
]
_POOLED_BEGIN = "; SET LOCAL ".join(["BEGIN ISOLATION LEVEL READ COMMITTED", *_TIMEOUTS])
# A plan that was prepared while a table was empty must still be good when it is full.
_SESSION_SETTINGS = (
    "SET enable_seqscan = off; SET enable_bitmapscan = off; "
    f"SET default_transaction_isolation = 'read committed'; SET {'; SET '.join(_TIMEOUTS)}"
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
    use_notify: bool = True
    """Whether a send wakes idle workers, which otherwise find it at their next poll."""


class _Cursor(FormatCursor):
    def __init__(self, cursor: Any) -> None:
        super().__init__(cursor)
        self.opening = _POOLED_BEGIN
        self.after_commit = ""
        """Runs apart from the transaction, in the same round trip as its COMMIT."""

    def begin(self) -> None:
        self._cursor.execute(self.opening, prepare=False)

    def commit(self) -> None:
        after, self.after_commit = self.after_commit, ""
        self._cursor.execute(f"COMMIT; {after}", prepare=False)

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        self._cursor.execute(statement.replace("?", "%s"), parameters or None, binary=True)


class PostgresTable(QueueTable):
    """The same table, in statements whose text does not vary with the size of a batch."""

    rows_a_statement = 1000
    claims_alone = True

    def claim(self, queue: str, limit: int, cursor: SqlCursor) -> list[Delivery]:
        lapses = "COALESCE(NULLIF(split_part(lease_token, '.', 2), ''), '0')::integer + 1"
        cursor.execute(
            f"UPDATE {self._name} SET leased_until = {self._now} + {self._lease_ms}, "
            f"lease_token = ? || CASE lease_token WHEN '' THEN '' ELSE '.' || ({lapses}) END "
            f"WHERE id = ANY(ARRAY(SELECT id FROM {self._name} "
            f"WHERE queue = ? AND {self._is_ready} "
            "ORDER BY available_at, id LIMIT ?::bigint FOR UPDATE SKIP LOCKED)) "
            "RETURNING id, message_id, headers, body, lease_token, available_at",
            (token_hex(8), queue, limit),
        )
        rows = sorted(cursor.fetchall(), key=itemgetter(5, 0))
        return [delivery_of(row, row[4], int(row[4].partition(".")[2] or 0)) for row in rows]

    def _insert_rows(self, rows: Sequence[Row], cursor: SqlCursor) -> None:
        if len(rows) == 1:
            return super()._insert_rows(rows, cursor)
        # Two parameters, as psycopg adapts each item of an array in Python.
        listed, bodies, start = [], [], 1
        for queue, message_id, headers, body, delay in rows:
            listed.append((queue, message_id, headers, start, len(body), delay))
            bodies.append(body)
            start += len(body)
        cursor.execute(
            f"{self._insert} SELECT item->>0, item->>1, item->>2, "
            f"substr(?, (item->3)::text::integer, (item->4)::text::integer), "
            f"{self._now} + (item->5)::text::bigint "
            "FROM jsonb_array_elements(?::jsonb) WITH ORDINALITY AS items (item, place) "
            "ORDER BY place",
            (b"".join(bodies), to_json(listed).decode()),
        )
        return None

    def _for_rows(
        self, cursor: SqlCursor, start: str, parameters: Sequence[Any], ids: Sequence[int]
    ) -> int:
        listed = f"{{{','.join(map(str, ids))}}}"
        cursor.execute(f"{start} id = ANY(?::bigint[])", (*parameters, listed))
        return cursor.rowcount


class PostgresTransport(SqlTransport):
    table_class = PostgresTable

    def __init__(self, config: TransportConfig) -> None:
        self._options = options = config.parse(PostgresOptions)
        database = PostgresDatabase(config, options)
        super().__init__(config, options, database, is_server=True)
        self._listener = Listener(database, options.table_name)

    def listen(self, queue: str, news: asyncio.Event) -> bool:
        return self._options.use_notify and self._listener.listen(queue, news)

    async def risks(self) -> list[str]:
        settings = await self.run(_unsafe_settings, writes=False)
        return [
            f"PostgreSQL has {name} off, so its crash can lose the newest messages. Turn it on."
            for name in settings
        ]

    async def close(self) -> None:
        self._listener.hang_up()
        await super().close()

    def _insert(self, packets: Sequence[Packet], cursor: SqlCursor) -> None:
        super()._insert(packets, cursor)
        if self._options.use_notify and isinstance(cursor, _Cursor):
            # Inside the transaction, NOTIFY would hold a server-wide lock while it is flushed.
            queues = {packet.queue or self.queues[0] for packet in packets}
            cursor.after_commit = announcement(self._options.table_name, queues)


def _unsafe_settings(cursor: SqlCursor) -> list[str]:
    cursor.execute(
        "SELECT name FROM pg_settings "
        "WHERE name IN ('fsync', 'synchronous_commit') AND setting = 'off' ORDER BY name"
    )
    return [name for (name,) in cursor.fetchall()]


class PostgresDatabase(ServerDatabase):
    driver_error = psycopg.Error
    dialect = Dialect(
        now="floor(extract(epoch FROM statement_timestamp()) * 1000)::bigint",
        lock_rows="FOR UPDATE SKIP LOCKED",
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
        # ILIKE, or any other collation, is several times as slow.
        lowered='lower({} COLLATE "C")',
        body_matches="encode(body, 'escape') COLLATE \"C\" ~* ?",
        whole_word=r"(?:^|[^a-z0-9]|\\[a-z0-9]{{1,5}}){0}(?:[^a-z0-9]|$)",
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
        cursor = _Cursor(connection.cursor())
        session = Session(connection, cursor, link)
        watchdog.watch(link, deadline)
        try:
            self._prepare(connection, cursor)
        except BaseException:
            session.close()
            raise
        return session

    def _prepare(self, connection: psycopg.Connection[Any], cursor: _Cursor) -> None:
        if (version := connection.info.server_version // 10_000) < _OLDEST_VERSION:
            raise TransportError(f"{self._name} is version {version}. Messenger needs 10 or later.")
        # A pooler makes up the process id that it greets us with.
        [(process,)] = connection.execute("SELECT pg_backend_pid()")
        self.is_pooled = process != connection.info.backend_pid
        if not self.is_pooled:
            cursor.opening = "BEGIN"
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
