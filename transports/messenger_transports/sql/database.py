"""What the SQL transport needs from a database: a dialect, and transactions on a DB-API driver."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from messenger.errors import TransportError, TransportUnavailable


class SqlCursor(Protocol):
    """Statements use `?` for a parameter."""

    @property
    def rowcount(self) -> int: ...
    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> object: ...
    def fetchall(self) -> list[Any]: ...


@dataclass(frozen=True)
class Dialect:
    now: str
    """The database's clock, in whole milliseconds since the epoch."""
    lock_rows: str
    """Ends a SELECT whose rows are about to be claimed."""
    create: Sequence[str]
    """Makes `{table}` and its index, if they are not there."""
    unless_present: str
    """Ends an INSERT that may meet its own key."""
    before_create: str | None = None
    in_order: str = ""
    """Follows `{table}` in a SELECT, where the planner has to be told to use the index."""
    lowered: str = "{}"
    """A text column, as that in which LIKE finds a lower-case ASCII word in any case."""
    body_matches: str = "body REGEXP ?"
    """The same for the body and a regular expression."""
    whole_word: str = r"{0}(?![a-z0-9])(?:(?<![a-z0-9]{0})|(?<=\\.{0})|(?<=\\u....{0}))"
    """That expression. It must take no longer where a word begins or ends like this one."""


class Database(Protocol):
    @property
    def dialect(self) -> Dialect: ...

    @property
    def has_returning(self) -> bool:
        """Whether a DELETE is known to take RETURNING."""

    def transact[T](
        self, work: Callable[[SqlCursor], T], timeout: float, *, writes: bool, alone: bool = False
    ) -> T:
        """Run `work` as one transaction, from any thread. Raises only `TransportError`s:
        `MissingTable` for that, and `TransportUnavailable` if it is worth trying again.

        With `alone`, each statement may commit by itself, which spares a BEGIN and a COMMIT.
        """

    def close(self) -> None: ...


class CommitUnknown(TransportUnavailable):
    """The connection was lost while the transaction was being committed."""


class MissingTable(TransportError):
    """The database has not been set up."""
