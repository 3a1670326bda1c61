"""`mysql://`, for MySQL and MariaDB, on PyMySQL."""

import os
import re
import socket
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, Literal
from urllib.parse import unquote

import pymysql
from pydantic import field_validator, model_validator
from pymysql.constants import CLIENT, ER

from messenger.errors import MessageRejected, TransportError, TransportUnavailable
from messenger.transport import TransportConfig
from messenger_transports.sql.database import Dialect, MissingTable, SqlCursor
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

# Too many connections, shutting down, killed.
_PASSING_ERRORS = (1040, 1053, 1927)
# A lock wait, and three ways to be read-only.
_DECLINING_ERRORS = (1205, 1290, 1792, 1836)
# Room for the headers that parking adds, so that whatever is accepted can also be parked.
_HEADROOM = 64 * 1024
_SPELLINGS = {"ssl-mode": "ssl_mode", "ssl-ca": "cacert", "ssl_ca": "cacert"}


class MysqlOptions(SqlOptions):
    unix_socket: str | None = None
    charset: Literal["utf8mb4"] = "utf8mb4"
    cacert: Path | None = None
    """Requires TLS, with the server's certificate checked against this file."""
    ssl_mode: (
        Literal["DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"] | None
    ) = None
    """As MySQL's own clients take it. Default: VERIFY_IDENTITY with `cacert`, else PREFERRED."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        if isinstance(data, Mapping):
            data = {_SPELLINGS.get(key, key): value for key, value in data.items()}
        return super()._check_keys(data)  # type: ignore[operator]

    @field_validator("ssl_mode", mode="before")
    @classmethod
    def _in_any_case(cls, mode: object) -> str:
        return str(mode).upper()


class MysqlTransport(SqlTransport):
    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(MysqlOptions)
        super().__init__(config, options, MysqlDatabase(config, options), is_server=True)

    async def risks(self) -> list[str]:
        if await self.run(_flushes_each_commit, writes=False):
            return []
        return [
            "MySQL confirms a message before it is on disk, so its crash can lose the newest. "
            "Set innodb_flush_log_at_trx_commit to 1."
        ]


def _flushes_each_commit(cursor: SqlCursor) -> bool:
    cursor.execute("SELECT @@innodb_flush_log_at_trx_commit")
    return cursor.fetchall()[0][0] in (1, 3)


class _BoundedCursor(FormatCursor):
    """The server answers a statement that is too long by hanging up, as if it had gone down."""

    max_packet = 0

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        size = sum(len(value) for value in parameters if isinstance(value, bytes))
        if size and 2 * size + _HEADROOM > self.max_packet:  # Escaping may double a body.
            raise MessageRejected(
                f"{size:,} bytes need a max_allowed_packet of over twice that, and the "
                f"server's is {self.max_packet:,}."
            )
        super().execute(statement, parameters)


class MysqlDatabase(ServerDatabase):
    driver_error = pymysql.Error
    has_returning = False
    dialect = Dialect(
        now="CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS SIGNED)",
        lock_rows="FOR UPDATE SKIP LOCKED",
        create=(
            """CREATE TABLE IF NOT EXISTS {table} (
    id BIGINT AUTO_INCREMENT PRIMARY KEY,
    queue VARCHAR(255) NOT NULL,
    available_at BIGINT NOT NULL DEFAULT 0,
    leased_until BIGINT NOT NULL DEFAULT 0,
    lease_token VARCHAR(32) NOT NULL DEFAULT '',
    message_id TEXT,
    headers MEDIUMTEXT NOT NULL,
    body LONGBLOB NOT NULL,
    INDEX {table}_order (queue, available_at, id)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin""",
        ),
        unless_present="ON DUPLICATE KEY UPDATE version = version",
        # Any other plan sorts, and to sort it locks every waiting row.
        in_order="FORCE INDEX ({table}_order)",
        # As one byte a character, which is quick, ignores case and takes any body.
        lowered="CONVERT(CAST({} AS BINARY) USING latin1)",
        body_matches="CONVERT(body USING latin1) REGEXP ?",
    )

    def __init__(
        self, config: TransportConfig, options: MysqlOptions, *, counts_unchanged_rows: bool = True
    ) -> None:
        self._dsn = dsn = config.dsn
        hosts = [(dsn.host, dsn.port), *dsn.other_hosts]
        super().__init__(hosts)
        if self.has_failover and options.unix_socket:
            raise config.error("give several hosts or a `unix_socket`, not both", "dsn")
        self._flags = CLIENT.FOUND_ROWS if counts_unchanged_rows else 0
        self._database = unquote(dsn.path.strip("/"))
        if not self._database:
            raise config.error("name the database, as in mysql://user:password@host/shop", "dsn")
        self._socket = options.unix_socket
        self._cacert = options.cacert and config.root / options.cacert
        if self._cacert and not self._cacert.is_file():
            raise config.error(f"there is no file {self._cacert}", "options", "cacert")
        self._ssl_mode = options.ssl_mode or ("VERIFY_IDENTITY" if self._cacert else "PREFERRED")
        if self._cacert and self._ssl_mode in ("DISABLED", "PREFERRED"):
            raise config.error(f"`cacert` requires TLS, so drop ssl-mode={self._ssl_mode}", "dsn")
        self._name = "MySQL at " + ",".join(f"{h or 'localhost'}:{p or 3306}" for h, p in hosts)

    def connect(self, host: Host, timeout: float) -> Session:
        deadline = monotonic() + timeout
        address = (host[0] or "localhost", host[1] or 3306)
        connection: Any = pymysql.connect(
            host=address[0],
            port=address[1],
            unix_socket=self._socket,
            user=self._dsn.user,
            password=(self._dsn.password or "").encode(),
            database=self._database,
            ssl=self._tls(),
            ssl_disabled=self._ssl_mode == "DISABLED",
            charset="utf8mb4",
            autocommit=True,
            binary_prefix=True,
            client_flag=self._flags,
            defer_connect=True,
        )
        opened = self._open_socket(address, timeout)
        # PyMySQL notes this only of a socket that it opened, and logs in differently over one.
        connection._secure = bool(self._socket)
        cursor = _BoundedCursor(connection.cursor())
        session = Session(connection, cursor, opened.dup())
        watchdog.watch(session.link, deadline)
        try:
            connection.connect(opened)
            self._prepare(cursor)
        except BaseException:
            session.close()
            raise
        return session

    def _tls(self) -> ssl.SSLContext | None:
        if self._ssl_mode in ("DISABLED", "PREFERRED"):
            return None
        context = ssl.create_default_context(cafile=self._cacert)
        context.check_hostname = self._ssl_mode == "VERIFY_IDENTITY"
        if self._ssl_mode == "REQUIRED" and not self._cacert:
            context.verify_mode = ssl.CERT_NONE
        return context

    def _open_socket(self, address: tuple[str, int], timeout: float) -> socket.socket:
        if self._socket:
            opened = socket.socket(socket.AF_UNIX)
            opened.settimeout(timeout)
            if code := opened.connect_ex(self._socket):
                opened.close()
                raise OSError(code, os.strerror(code))
        else:
            opened = socket.create_connection(address, timeout)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opened.settimeout(None)
        return opened

    def _prepare(self, cursor: _BoundedCursor) -> None:
        cursor.execute("SELECT VERSION(), @@max_allowed_packet, @@read_only + @@innodb_read_only")
        [(version, cursor.max_packet, is_read_only)] = cursor.fetchall()
        self.has_returning = is_mariadb = "MariaDB" in version
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < ((10, 6) if is_mariadb else (8, 0)):
            raise TransportError(
                f"{self._name} is version {version}. Messenger needs MySQL 8 or MariaDB 10.6."
            )
        if is_read_only and self.has_failover:
            raise pymysql.OperationalError(ER.OPTION_PREVENTS_STATEMENT, "it is read-only")
        cursor.execute("SET time_zone = '+00:00'")  # Or an hour of each autumn would come twice.
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")  # No gap locks.
        # MySQL has only a limit on all idleness. A connection that it ends is simply replaced.
        limit = "idle_transaction_timeout" if is_mariadb else "wait_timeout"
        cursor.execute(f"SET SESSION {limit} = {LONGEST_CALL}")

    def translate(self, error: Exception) -> TransportError:
        code, text = error.args if len(error.args) == 2 else (2000, str(error))
        if code == ER.NO_SUCH_TABLE:
            return MissingTable(f"{self._name} says: {text}. Run `messenger setup` to create it.")
        if code == ER.LOCK_DEADLOCK:
            return Conflict(f"{self._name} says: {text}.")
        if code in _DECLINING_ERRORS:
            return Declined(f"{self._name} cannot take writes just now: {text}.")
        is_the_clients = isinstance(error, OSError) or code == 0 or 2000 <= code < 3000
        if is_the_clients or code in _PASSING_ERRORS:
            return TransportUnavailable(f"Cannot reach {self._name}: {text or 'it hung up'}.")
        return TransportError(f"{self._name} refused: {text}.")
