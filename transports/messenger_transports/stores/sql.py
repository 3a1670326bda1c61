"""The store's table, version 1, and every statement on it.

A row whose `expires_at` has come is absent. That is also how a key that is not there gets locked:
by writing such a row for it. Times are milliseconds on the database's clock.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from messenger.errors import TransportError
from messenger.store import Change
from messenger_transports.sql.database import Database, SqlCursor
from messenger_transports.sql.schema import Schema
from messenger_transports.sql.transport import SqlOptions
from messenger_transports.stores.common import TIMEOUT, Namespace, add, milliseconds, store_error

_SWEEP_INTERVAL = 10.0
_WRITES_A_SWEEP = 200
_ROWS_A_SWEEP = 500
_SWEEP_TIMEOUT = 0.5
_CANNOT_OVERFLOW = 10**18


@dataclass(frozen=True)
class StoreDialect:
    create: Sequence[str]
    overwrite: str = (
        "ON CONFLICT (name) DO UPDATE "
        "SET content = excluded.content, expires_at = excluded.expires_at"
    )
    """Ends an INSERT, as do the next two."""
    overwrite_expired: str = overwrite + " WHERE {table}.expires_at <= {now}"
    lock: str = "ON CONFLICT (name) DO UPDATE SET expires_at = 0 WHERE 1 = 0"
    add: tuple[str, str] | None = None
    """`content` plus a parameter, and whether `content` is a number of at most 18 digits."""
    last_sum: str | None = None
    """Where UPDATE returns nothing: the query for what `add` came to, if that was over zero."""


class SqlStore:
    def __init__(
        self, app_name: str, options: SqlOptions, database: Database, dialect: StoreDialect
    ) -> None:
        is_named = "table_name" in options.model_fields_set
        self._table = table = f"{options.table_name}_store" if is_named else "messenger_store"
        self._database = database
        self._schema = Schema(database, table, dialect.create, options.auto_setup)
        self._keys = Namespace(app_name)
        self._now = now = database.dialect.now
        self._live = live = f"expires_at > {now}"
        self._sweep_at = 0.0
        self._writes = 0

        insert = f"INSERT INTO {table} (name, content, expires_at) VALUES"
        self._get = f"SELECT content FROM {table} WHERE name = ? AND {live}"
        self._put = f"{insert} (?, ?, {now} + ?) {dialect.overwrite}"
        self._add = f"{insert} (?, ?, {now} + ?) " + dialect.overwrite_expired.format(
            table=table, now=now
        )
        self._lock = f"{insert} (?, ?, 0) {dialect.lock}"
        # MySQL counts only the rows that change, so the expiry always does.
        self._replace = (
            f"UPDATE {table} SET content = ?, expires_at = COALESCE(NULLIF({now} + ?, expires_at), "
            f"expires_at + 1) WHERE name = ? AND content = ? AND {live}"
        )
        self._delete = f"DELETE FROM {table} WHERE name = ?"
        self._increment = dialect.add and (
            f"UPDATE {table} SET content = {dialect.add[0]} "
            f"WHERE name = ? AND {live} AND {dialect.add[1]}"
        )
        self._last_sum = dialect.last_sum

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        if len(keys) == 1:
            rows = self._rows(self._get, self._keys.name(keys[0]))
            return [rows[0][0] if rows else None]
        names = [self._keys.name(key) for key in keys]
        return self._run(partial(self._read, names)) if names else []

    def put(self, key: str, value: bytes, ttl: float | None) -> None:
        self._change(self._put, self._keys.name(key), value, milliseconds(ttl))

    def take(self, key: str) -> bytes | None:
        if self._database.has_returning:
            statement = f"{self._delete} AND {self._live} RETURNING content"
            rows = self._rows(statement, self._keys.name(key), writes=1)
            return rows[0][0] if rows else None
        while True:
            [value] = self.get([key])
            if value is None or self.commit([Change(key, value, None)]):
                return value

    def increment(self, key: str, by: int, ttl: float | None) -> int:
        name = self._keys.name(key)
        is_easy = by > 0 if self._last_sum else self._database.has_returning
        if self._increment and is_easy and abs(by) < _CANNOT_OVERFLOW:
            if rows := self._run(partial(self._increment_live, name, by), writes=1):
                return int(rows[0][0])
            if self.commit([Change(key, None, b"%d" % by, ttl)]):
                return by
        return self._run(partial(self._increment_locked, name, by, ttl), writes=1, alone=False)

    def commit(self, changes: Sequence[Change]) -> bool:
        if len(changes) != 1:
            work = partial(self._commit_locked, changes)
            return not changes or self._run(work, writes=len(changes), alone=False)
        key, expected, value, ttl = changes[0]
        name = self._keys.name(key)
        if expected is None and value is None:
            return self.get([key]) == [None]
        if expected is None:
            return self._change(self._add, name, value, milliseconds(ttl))
        if value is None:
            return self._change(f"{self._delete} AND content = ? AND {self._live}", name, expected)
        return self._change(self._replace, value, milliseconds(ttl), name, expected)

    def scan(self, folder: str, limit: int) -> dict[str, bytes]:
        first = self._keys.name(folder)
        rows = self._rows(
            f"SELECT name, content FROM {self._table} "
            f"WHERE name >= ? AND name < ? AND {self._live} ORDER BY name DESC LIMIT ?",
            first,
            first + b"\xff",  # No UTF-8 has this byte.
            min(max(limit, 0), 2**62),
        )
        return {self._keys.key(name): content for name, content in rows}

    def now(self) -> float:
        return int(self._rows(f"SELECT {self._now}")[0][0]) / 1000

    def setup(self) -> None:
        try:
            self._schema.create(monotonic() + TIMEOUT)
        except TransportError as error:
            raise store_error(error) from None

    def setup_sql(self) -> list[str]:
        return self._schema.statements()

    def close(self) -> None:
        self._database.close()

    def _rows(self, statement: str, *parameters: Any, writes: int = 0) -> list[Any]:
        def work(cursor: SqlCursor) -> list[Any]:
            cursor.execute(statement, parameters)
            return cursor.fetchall()

        return self._run(work, writes)

    def _change(self, statement: str, *parameters: Any) -> bool:
        def work(cursor: SqlCursor) -> bool:
            cursor.execute(statement, parameters)
            return cursor.rowcount > 0

        return self._run(work, writes=1)

    def _run[T](self, work: Callable[[SqlCursor], T], writes: int = 0, alone: bool = True) -> T:
        started = monotonic()
        try:
            result = self._schema.transact(work, started + TIMEOUT, writes > 0, alone)
        except TransportError as error:
            raise store_error(error) from None
        self._writes += writes
        if writes and (self._writes >= _WRITES_A_SWEEP or started > self._sweep_at):
            self._sweep()
        return result

    def _read(self, names: Sequence[bytes], cursor: SqlCursor) -> list[bytes | None]:
        cursor.execute(
            f"SELECT name, content FROM {self._table} WHERE {_among(names)} AND {self._live}", names
        )
        found = dict(cursor.fetchall())
        return [found.get(name) for name in names]

    def _read_locked(self, names: Sequence[bytes], cursor: SqlCursor) -> list[bytes | None]:
        for name in sorted(names):  # Everyone locks in one order, so nobody deadlocks.
            cursor.execute(self._lock, (name, b""))
        return self._read(names, cursor)

    def _commit_locked(self, changes: Sequence[Change], cursor: SqlCursor) -> bool:
        names = [self._keys.name(change.key) for change in changes]
        if self._read_locked(names, cursor) != [change.expected for change in changes]:
            return False
        for name, (_, _, value, ttl) in zip(names, changes, strict=True):
            if value is None:
                cursor.execute(self._delete, (name,))
            else:
                cursor.execute(self._put, (name, value, milliseconds(ttl)))
        return True

    def _increment_live(self, name: bytes, by: int, cursor: SqlCursor) -> list[Any]:
        returning = "" if self._last_sum else " RETURNING content"
        cursor.execute(f"{self._increment}{returning}", (by, name))
        if self._last_sum:
            if not cursor.rowcount:
                return []
            cursor.execute(self._last_sum)
        return cursor.fetchall()

    def _increment_locked(self, name: bytes, by: int, ttl: float | None, cursor: SqlCursor) -> int:
        [held] = self._read_locked([name], cursor)
        digits = b"%d" % add(held, by)
        if held is None:
            cursor.execute(self._put, (name, digits, milliseconds(ttl)))
        else:
            cursor.execute(f"UPDATE {self._table} SET content = ? WHERE name = ?", (digits, name))
        return int(digits)

    def _sweep(self) -> None:
        """Delete more expired rows than were written since the last time."""
        limit, self._writes = max(_ROWS_A_SWEEP, self._writes), 0
        self._sweep_at = monotonic() + _SWEEP_INTERVAL

        def work(cursor: SqlCursor) -> None:
            cursor.execute(
                f"SELECT name FROM {self._table} WHERE expires_at <= {self._now} "
                f"ORDER BY expires_at LIMIT ? {self._database.dialect.lock_rows}",
                (limit,),
            )
            if names := [name for (name,) in cursor.fetchall()]:
                cursor.execute(f"DELETE FROM {self._table} WHERE {_among(names)}", names)

        with suppress(TransportError):  # The caller's own write is done, and must be reported so.
            self._database.transact(work, _SWEEP_TIMEOUT, writes=True)


def _among(names: Sequence[bytes]) -> str:
    return f"name IN ({', '.join('?' * len(names))})"
