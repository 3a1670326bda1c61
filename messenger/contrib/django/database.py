"""One of Django's databases, as the home of the outbox."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from io import StringIO
from typing import Any

from django.core.management import call_command
from django.db import Error, connections
from django.db.transaction import atomic

from messenger.errors import TransportUnavailable
from messenger.outbox.database import Cursor, Kind


class QuestionMarkCursor:
    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    @property
    def rowcount(self) -> int:
        return int(self._cursor.rowcount)

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> None:
        self._cursor.execute(statement.replace("?", "%s"), list(parameters))

    def fetchall(self) -> list[Any]:
        return list(self._cursor.fetchall())


class DjangoDatabase:
    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.kind: Kind = connections[alias].vendor

    def transact[T](self, work: Callable[[Cursor], T], *, writes: bool) -> T:
        connection = connections[self.alias]
        try:
            connection.ensure_connection()
            with (
                connection.wrap_database_errors,
                atomic(self.alias) if writes else nullcontext(),
                # Not `cursor()`, with which DEBUG would log each of the relay's polls.
                connection.make_cursor(connection.create_cursor()) as cursor,
            ):
                return work(QuestionMarkCursor(cursor))
        except Error as error:
            self.close()
            raise self._unavailable(error) from None

    def setup(self) -> None:
        try:
            call_command("migrate", "messenger", database=self.alias, verbosity=0)
        except Error as error:
            raise self._unavailable(error) from None

    def setup_sql(self) -> list[str]:
        sql = call_command(
            "sqlmigrate", "messenger", "0001", database=self.alias, stdout=StringIO()
        )
        return [sql.strip().removesuffix(";")]

    def close(self) -> None:
        if not (connection := connections[self.alias]).in_atomic_block:
            with suppress(Error):
                connection.close()

    def _unavailable(self, error: Exception) -> TransportUnavailable:
        reason = str(error).partition("\n")[0].rstrip(".")
        advice = " Has `manage.py migrate` been run?" if "messenger_" in reason else ""
        return TransportUnavailable(f"The database {self.alias!r} said: {reason}.{advice}")
