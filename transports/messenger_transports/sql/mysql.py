"""`mysql://`, for MySQL and MariaDB, on PyMySQL."""

import re
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import pymysql
from pymysql.constants import CLIENT, ER

from messenger.errors import MessageRejected, TransportError, TransportUnavailable
from messenger.transport import TransportConfig
from messenger_transports.sql.database import Dialect, MissingTable
from messenger_transports.sql.server import (
    CONNECT_TIMEOUT,
    LONGEST_CALL,
    Conflict,
    FormatCursor,
    ServerDatabase,
)
from messenger_transports.sql.transport import SqlOptions, SqlTransport

# Too many connections, shutting down, a lock wait, read-only, killed.
_PASSING_ERRORS = (1040, 1053, 1205, 1290, 1927)
# Room for the headers that parking adds, so that whatever is accepted can also be parked.
_HEADROOM = 64 * 1024


class MysqlOptions(SqlOptions):
    unix_socket: str | None = None
    charset: Literal["utf8mb4"] = "utf8mb4"
    cacert: Path | None = None
    """Requires TLS, with the server's certificate checked against this file."""


class MysqlTransport(SqlTransport):
    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(MysqlOptions)
        super().__init__(config, options, MysqlDatabase(config, options), is_server=True)


class _BoundedCursor(FormatCursor):
    """The server answers a statement that is too long by hanging up, as if it had gone down."""

    def __init__(self, cursor: Any, max_packet: int) -> None:
        super().__init__(cursor)
        self._max_packet = max_packet

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        size = sum(len(value) for value in parameters if isinstance(value, bytes))
        if size and 2 * size + _HEADROOM > self._max_packet:  # Escaping may double a body.
            raise MessageRejected(
                f"{size:,} bytes of messages need a max_allowed_packet of over twice that, and the "
                f"server's is {self._max_packet:,}."
            )
        super().execute(statement, parameters)


class MysqlDatabase(ServerDatabase):
    driver_error = pymysql.Error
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
    )

    def __init__(self, config: TransportConfig, options: MysqlOptions) -> None:
        super().__init__()
        self._dsn = dsn = config.dsn
        self._database = unquote(dsn.path.strip("/"))
        if not self._database:
            raise config.error("name the database, as in mysql://user:password@host/shop", "dsn")
        self._socket = options.unix_socket
        self._cacert = options.cacert and config.root / options.cacert
        if self._cacert and not self._cacert.is_file():
            raise config.error(f"there is no file {self._cacert}", "options", "cacert")
        self._name = f"MySQL at {dsn.host or 'localhost'}:{dsn.port or 3306}"
        self._max_packet = 0

    def connect(self) -> Any:
        connection = pymysql.connect(
            host=self._dsn.host,
            port=self._dsn.port or 3306,
            unix_socket=self._socket,
            user=self._dsn.user,
            password=(self._dsn.password or "").encode(),
            database=self._database,
            ssl=ssl.create_default_context(cafile=self._cacert) if self._cacert else None,
            charset="utf8mb4",
            autocommit=True,
            binary_prefix=True,
            client_flag=CLIENT.FOUND_ROWS,
            connect_timeout=CONNECT_TIMEOUT,
            read_timeout=LONGEST_CALL,
            write_timeout=LONGEST_CALL,
        )
        cursor = connection.cursor()
        cursor.execute("SELECT VERSION(), @@max_allowed_packet")
        [(version, self._max_packet)] = cursor.fetchall()
        oldest = (10, 6) if "MariaDB" in version else (8, 0)
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            connection.close()
            raise TransportError(
                f"{self._name} is version {version}. Messenger needs MySQL 8 or MariaDB 10.6."
            )
        cursor.execute("SET time_zone = '+00:00'")  # Or an hour of each autumn would come twice.
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")  # No gap locks.
        return connection

    def interrupt(self) -> None:
        """PyMySQL's own timeouts end the call."""

    def cursor(self, connection: Any) -> FormatCursor:
        return _BoundedCursor(connection.cursor(), self._max_packet)

    def translate(self, error: Exception) -> TransportError:
        code, text = error.args if len(error.args) == 2 else (2000, str(error))
        if code == ER.NO_SUCH_TABLE:
            return MissingTable(f"{self._name} says: {text}. Run `messenger setup` to create it.")
        if code == ER.LOCK_DEADLOCK:
            return Conflict(f"{self._name} says: {text}.")
        is_the_clients = code == 0 or 2000 <= code < 3000
        if is_the_clients or code in _PASSING_ERRORS:
            return TransportUnavailable(f"Cannot reach {self._name}: {text or 'it hung up'}.")
        return TransportError(f"{self._name} refused: {text}.")
