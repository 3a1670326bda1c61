"""The relay's own connections to the database that `outbox:` names."""

import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import monotonic

from messenger.transport import TransportConfig
from messenger_transports.patience import ADMIN_TIMEOUT, REPLY_TIMEOUT
from messenger_transports.sql.database import Database, SqlCursor
from messenger_transports.sql.schema import Schema
from messenger_transports.sql.sqlite import SqliteDatabase, database_file
from messenger_transports.sql.transport import SqlOptions


class SqlOutboxDatabase:
    def __init__(
        self, config: TransportConfig, kind: str, table: str, create: Sequence[str]
    ) -> None:
        self.kind = kind
        self._config = config
        self._table = table
        self._create = create
        # A forked child leaves its parent's alone: even collecting them would cut off both.
        self._by_process: dict[int, tuple[Database, Schema]] = {}
        self._ours()

    def transact[T](self, work: Callable[[SqlCursor], T], *, writes: bool) -> T:
        return self._ours()[1].transact(work, monotonic() + REPLY_TIMEOUT, writes)

    def setup(self) -> None:
        self._ours()[1].create(monotonic() + ADMIN_TIMEOUT)

    def setup_sql(self) -> list[str]:
        return self._ours()[1].statements()

    def close(self) -> None:
        self._ours()[0].close()

    def _ours(self) -> tuple[Database, Schema]:
        if (process := os.getpid()) not in self._by_process:
            database, options = _open(self._config, self.kind)
            if "table_name" in options.model_fields_set:
                raise self._config.error("its tables cannot be renamed: drop `table_name`", "dsn")
            schema = Schema(database, self._table, self._create, options.auto_setup)
            self._by_process.setdefault(process, (database, schema))
        return self._by_process[process]


class _ApplicationsFile(SqliteDatabase):
    """It keeps the journal mode that the application chose."""

    def _writing_alone(self, deadline: float) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def _open(self, file: str, timeout: float) -> sqlite3.Connection:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        return sqlite3.connect(file, timeout=timeout, isolation_level=None, check_same_thread=False)


def _open(config: TransportConfig, kind: str) -> tuple[Database, SqlOptions]:
    if kind == "sqlite":
        return _ApplicationsFile(database_file(config)), config.parse(SqlOptions)
    try:
        if kind == "mysql":
            from messenger_transports.sql.mysql import MysqlDatabase, MysqlOptions

            return MysqlDatabase(config, mysql := config.parse(MysqlOptions)), mysql
        from messenger_transports.sql.postgres import PostgresDatabase, PostgresOptions

        return PostgresDatabase(config, postgres := config.parse(PostgresOptions)), postgres
    except ImportError as error:
        raise config.missing_driver(error, kind, kind.replace("postgresql", "postgres")) from None
