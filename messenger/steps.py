"""`Chain` and `Batch`: values that say what is to run, given to `dispatch`."""

from collections.abc import AsyncIterable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Self, Unpack

from messenger.envelope import StepOptions

Members = Iterable[object] | AsyncIterable[object]


class Workflow:
    """Not a message: the bus takes it apart."""


class _OfOneList(Workflow):
    def __new__(cls, *lists: object, **_: object) -> Self:
        if len(lists) > 1:
            raise TypeError(f"{cls.__name__} takes one list: write {cls.__name__}([a, b]).")
        return super().__new__(cls)


@dataclass(frozen=True)
class Chain(_OfOneList):
    """Each step is sent once the one before has succeeded. A final failure sends `catch`."""

    steps: Iterable[object]
    _: KW_ONLY
    catch: object = None


@dataclass(frozen=True)
class Batch(_OfOneList):
    """Members that run in parallel, and the messages to send as they end.

    then: when all have succeeded.
    catch: on the first final failure, which cancels the rest unless `allow_failures`.
    finally_: when none is pending, whatever happened.
    """

    members: Members
    _: KW_ONLY
    name: str = ""
    then: object = None
    catch: object = None
    finally_: object = None
    allow_failures: bool = False


class Step:
    """A step, member or callback with options of its own, as `dispatch` takes them."""

    def __init__(self, message: object, **options: Unpack[StepOptions]) -> None:
        self.message = message
        self.options = options

    def __repr__(self) -> str:
        return f"Step({self.message!r}, **{self.options!r})"


@dataclass(frozen=True)
class Addition(Workflow):
    """More members for a batch that is under way."""

    batch: str
    members: Members
    by_member: int | None = None


@dataclass(frozen=True)
class Amendment(Workflow):
    """More steps for the chain that a handler is in."""

    steps: Iterable[object]
    at_front: bool
