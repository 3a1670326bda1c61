"""What became of one delivery."""

from asyncio import Future
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import StrEnum

from messenger.link import Link
from messenger.threads import Answer
from messenger.transport import Packet

Step = Callable[[], Awaitable[None]]


class Kind(StrEnum):
    """From the mildest to the gravest."""

    HANDLED = "handled"
    DISCARDED = "discarded"
    RELEASED = "released"
    RETRY = "retry"
    FAILED = "failed"


@dataclass(slots=True)
class Outcome:
    kind: Kind
    id: str
    type: str
    attempt: int
    seconds: float = 0
    error: BaseException | None = None
    delay: float | None = None
    successors: list[tuple[Link, Packet]] = field(default_factory=list)
    """The retries and dead letters that must be confirmed before the delivery is acknowledged."""
    steps: list[Step] = field(default_factory=list)
    """What else must succeed before then, in order. Each is safe to repeat."""
    shortcut: Future[Answer] | None = None
    """Shared by many outcomes, to spare each a task. If it answers True, its one step is done."""
    keeps_slot: bool = False
    """No other message may take its slot until it is settled."""
