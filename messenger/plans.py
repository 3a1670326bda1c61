"""Work that is encoded and routed, but not yet sent. Format version 1, in docs/workflows.md.

A plan needs none of the user's classes, so it can wait inside a message, a batch or an outbox row.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, TypeAdapter, ValidationError

from messenger.envelope import Status
from messenger.errors import InvalidMessage, UndecodableMessage
from messenger.schema import summarize

MOST_STEPS = 1000

_REST = b'"$chain":'


@dataclass(frozen=True, slots=True)
class Unique:
    key: str
    seconds: float


@dataclass(slots=True)
class Send:
    id: str
    body: bytes
    headers: dict[str, Any]
    transports: tuple[str, ...] = ()
    """With none, it has no route."""
    queue: str | None = None
    routing_key: str | None = None
    delay: float = 0
    unique: Unique | None = None
    message: Annotated[Any, Field(exclude=True)] = None
    """The object itself, in the process that planned it."""


@dataclass(slots=True)
class ChainPlan:
    id: str
    steps: list[Plan]
    catch: Plan | None = None
    unique: Unique | None = None


@dataclass(slots=True)
class BatchPlan:
    id: str
    members: list[Plan]
    name: str = ""
    allow_failures: bool = False
    callbacks: dict[str, Plan] = field(default_factory=dict)
    """Any of `then`, `catch` and `finally`."""


Plan = Send | ChainPlan | BatchPlan


@dataclass(frozen=True, slots=True)
class Sequel:
    """What waits for a message or a batch to end."""

    chains: tuple[ChainPlan, ...] = ()
    """What is left of each chain that it is in, the outermost first."""
    batch: str | None = None
    member: int | None = None
    """Its place in that batch. None for a callback, which only gets to look at it."""

    @property
    def place(self) -> tuple[str, int] | None:
        """Where it counts."""
        return None if self.batch is None or self.member is None else (self.batch, self.member)

    @property
    def waits(self) -> bool:
        return bool(self.chains) or self.member is not None

    def amended(self, first: list[Plan], last: list[Plan]) -> Sequel:
        *outer, chain = self.chains
        steps = [*first, *chain.steps, *last]
        check_length(steps)
        return replace(self, chains=(*outer, replace(chain, steps=steps)))


class Holder(Protocol):
    """Takes a dispatch in place of its broker: an outbox, a chain being planned, a fake."""

    status: Status
    holds_inline: bool
    """Whether it also takes a message that would be handled on the spot."""

    async def hold(self, plan: Plan) -> None: ...


@dataclass(slots=True)
class _Versioned[T]:
    v: Literal[1]
    data: T


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_Versioned[kind])


def dump(kind: Any, value: object) -> bytes:
    """`kind` is the type of `value`: a plan, or anything made of plans."""
    return _adapter(kind).dump_json(_Versioned(1, value), exclude_defaults=True)


def load(kind: Any, data: bytes) -> Any:
    try:
        return _adapter(kind).validate_json(data).data
    except ValidationError as invalid:
        raise UndecodableMessage(
            f"Its steps are malformed, or from a newer version of Messenger: {summarize(invalid)}"
        ) from None


def check_length(steps: list[Any]) -> None:
    if len(steps) > MOST_STEPS:
        raise InvalidMessage(
            f"A chain has at most {MOST_STEPS:,} steps, as each carries the rest. Use a Batch, or "
            "let a step append the next."
        )


def join(body: bytes, chains: tuple[ChainPlan, ...]) -> bytes:
    """The message's own JSON, with the rest of its chains as one more field."""
    if not body.endswith(b"}"):
        raise InvalidMessage("A step of a chain has to be a JSON object, which a RootModel is not.")
    comma = b" " if body == b"{}" else b","
    return b"".join((body[:-1], comma, _REST, dump(tuple[ChainPlan, ...], chains), b"}"))


def split(body: bytes, length: int) -> tuple[bytes, tuple[ChainPlan, ...]]:
    """Undo `join`, given the length of the message's own JSON."""
    return body[: length - 1] + b"}", load(tuple[ChainPlan, ...], body[length + len(_REST) : -1])
