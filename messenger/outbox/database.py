"""What the outbox needs from a database."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

Kind = Literal["postgresql", "mysql", "sqlite"]


class Cursor(Protocol):
    """Statements use `?` for a parameter, and hold no `%`."""

    @property
    def rowcount(self) -> int: ...
    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> object: ...
    def fetchall(self) -> list[Any]: ...


class OutboxDatabase(Protocol):
    """A way in that is apart from the application's transactions.

    It is called on any thread, with no loop running there, and raises only `TransportError`s.
    """

    @property
    def kind(self) -> Kind: ...

    def transact[T](self, work: Callable[[Cursor], T], *, writes: bool) -> T:
        """With `writes`, as one transaction. Without, each statement may stand alone."""

    def setup(self) -> None:
        """Create the tables, if they are not there."""

    def setup_sql(self) -> list[str]: ...

    def close(self) -> None:
        """A later call connects again."""
