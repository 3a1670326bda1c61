"""Making one of our tables on first use, and refusing one that a newer Messenger made."""

from collections.abc import Callable, Sequence
from time import monotonic

from messenger.errors import TransportError
from messenger_transports.sql.database import Database, MissingTable, SqlCursor

SCHEMA_VERSION = 1
_SCHEMA_TABLE = "messenger_schema"


class Schema:
    def __init__(
        self, database: Database, table: str, create: Sequence[str], auto_setup: bool
    ) -> None:
        self.is_checked = False
        self._database = database
        self._table = table
        self._create = create
        self._auto_setup = auto_setup

    def statements(self) -> list[str]:
        """What `create` runs. The version goes last, as MySQL commits each of these by itself."""
        return [
            f"CREATE TABLE IF NOT EXISTS {_SCHEMA_TABLE} "
            "(table_name VARCHAR(190) PRIMARY KEY, version INTEGER NOT NULL)",
            *(statement.format(table=self._table) for statement in self._create),
            f"INSERT INTO {_SCHEMA_TABLE} VALUES ('{self._table}', {SCHEMA_VERSION}) "
            + self._database.dialect.unless_present,
        ]

    def create(self, deadline: float) -> None:
        self._database.transact(self._run_statements, _left(deadline), writes=True)
        self.is_checked = True

    def transact[T](
        self, work: Callable[[SqlCursor], T], deadline: float, writes: bool, alone: bool = False
    ) -> T:
        """As the database's own, with the table there."""
        transact = self._database.transact
        try:
            if not self.is_checked:
                transact(self._check_version, _left(deadline), writes=False)
                self.is_checked = True
            return transact(work, _left(deadline), writes=writes, alone=alone)
        except MissingTable:
            if not self._auto_setup:
                raise
        self.create(deadline)
        return transact(work, _left(deadline), writes=writes, alone=alone)

    def _run_statements(self, cursor: SqlCursor) -> None:
        first, *rest = self.statements()
        if before := self._database.dialect.before_create:
            cursor.execute(before)
        cursor.execute(first)
        self._check_version(cursor)
        for statement in rest:
            cursor.execute(statement)

    def _check_version(self, cursor: SqlCursor) -> None:
        cursor.execute(f"SELECT version FROM {_SCHEMA_TABLE} WHERE table_name = ?", (self._table,))
        versions = [version for (version,) in cursor.fetchall()]
        if versions and versions[0] != SCHEMA_VERSION:
            raise TransportError(
                f"The table {self._table} has schema version {versions[0]}, and this Messenger "
                f"knows version {SCHEMA_VERSION}. Upgrade Messenger; the table is untouched."
            )


def _left(deadline: float) -> float:
    return max(deadline - monotonic(), 0)
