"""The envelope: a message with its id and stamps, as middleware and callers see it."""

import os
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from time import time_ns
from typing import Any, Never, TypedDict

from messenger.errors import InvalidMessage, RoutingError, suggest
from messenger.message import is_message_class
from messenger.stamps import (
    BatchStamp,
    CauseStamp,
    DelayStamp,
    HandledStamp,
    QueueStamp,
    ReceivedStamp,
    RoutingKeyStamp,
    Stamp,
    TransportStamp,
    UniqueStamp,
)
from messenger.units import to_seconds

MAX_ID_BYTES = 255


class Status(StrEnum):
    PENDING = "pending"
    """On its way through the middleware, or waiting for its parent's handler to succeed."""
    SENT = "sent"
    """Every transport on its route has confirmed it."""
    HANDLED = "handled"
    """Its handlers ran in this process."""
    DEFERRED = "deferred"
    """Its handlers will run in this process, once the response has been sent."""
    SKIPPED = "skipped"
    """`when=False`, a middleware or `Discard` stopped it."""
    DUPLICATE = "duplicate"
    """Another message holds its `unique` key, so it was not sent."""
    AWAITING_COMMIT = "awaiting_commit"
    """It goes once its transaction has committed."""


@dataclass(frozen=True, init=False)
class Envelope[M]:
    message: M
    id: str
    stamps: tuple[Stamp, ...]
    status: Status
    attempt: int

    def __init__(
        self,
        message: M,
        id: str,
        stamps: tuple[Stamp, ...] = (),
        status: Status = Status.PENDING,
        attempt: int = 1,
    ) -> None:
        fields = self.__dict__  # Twice as quick as a frozen dataclass's own way in.
        fields["message"], fields["id"], fields["stamps"] = message, id, stamps
        fields["status"], fields["attempt"] = status, attempt

    @property
    def received(self) -> bool:
        """True in a worker, false at dispatch."""
        return self.last(ReceivedStamp) is not None

    @property
    def correlation_id(self) -> str:
        """Shared by all that followed from one dispatch: by default, that one's id."""
        if (cause := self.last(CauseStamp)) and cause.correlation_id:
            return cause.correlation_id
        return str(stamp.batch.id) if (stamp := self.last(BatchStamp)) else self.id

    @property
    def causation_id(self) -> str | None:
        """The id of the message whose handling led to this one."""
        return cause.causation_id if (cause := self.last(CauseStamp)) else None

    @property
    def result(self) -> Any:
        """What the first handler returned, if the message was handled in this process."""
        return next((stamp.result for stamp in self.all(HandledStamp)), None)

    def last[S: Stamp](self, kind: type[S]) -> S | None:
        """The newest stamp of this class."""
        for stamp in reversed(self.stamps):
            # Not isinstance(): on a pydantic class a miss goes through the slow ABC machinery.
            if kind in type(stamp).__mro__:
                return stamp  # type: ignore[return-value]
        return None

    def all[S: Stamp](self, kind: type[S]) -> list[S]:
        """Every stamp of this class, oldest first."""
        return [stamp for stamp in self.stamps if isinstance(stamp, kind)]

    def with_stamps(self, *stamps: Stamp) -> Envelope[M]:
        return self.with_status(self.status, as_stamps(stamps))

    def without(self, kind: type[Stamp]) -> Envelope[M]:
        return replace(self, stamps=tuple(s for s in self.stamps if not isinstance(s, kind)))

    def with_message[N](self, message: N) -> Envelope[N]:
        return Envelope(message, self.id, self.stamps, self.status, self.attempt)

    def with_status(self, status: Status, stamps: tuple[Stamp, ...] = ()) -> Envelope[M]:
        return Envelope(self.message, self.id, self.stamps + stamps, status, self.attempt)


being_handled: ContextVar[Envelope[Any] | None] = ContextVar("messenger.handled", default=None)


class RouteOptions(TypedDict, total=False):
    """Where and when a message goes."""

    delay: float | timedelta | None
    transport: str | Iterable[str] | None
    queue: str | None
    routing_key: str | None
    stamps: Iterable[Stamp]
    unique: str | int | None
    unique_for: float | timedelta | None


class StepOptions(RouteOptions, total=False):
    when: bool


class SendOptions(RouteOptions, total=False):
    at: datetime | None
    correlation_id: str | None


class DispatchOptions(SendOptions, total=False):
    when: bool
    id: str | None


_random_halves: list[str] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_random_halves.clear)


def new_id() -> str:
    """Unique, and sorted by the millisecond it was made in."""
    while True:
        try:
            return f"{time_ns() // 1_000_000:012x}{_random_halves.pop()}"
        except IndexError:  # Many at a time, as each call to the kernel lets go of the GIL.
            _random_halves.extend(os.urandom(10 * 64).hex(" ", 10).split())


def wrap[M](
    message: M,
    *,
    delay: float | timedelta | None = None,
    at: datetime | None = None,
    transport: str | Iterable[str] | None = None,
    queue: str | None = None,
    routing_key: str | None = None,
    stamps: Iterable[Stamp] = (),
    when: bool = True,
    id: str | None = None,
    unique: str | int | None = None,
    unique_for: float | timedelta | None = None,
    correlation_id: str | None = None,
    **unknown: Never,
) -> Envelope[M]:
    """Put a message in an envelope, with the options of `dispatch` as its stamps."""
    if unknown:
        hint = suggest(wrong := min(unknown), DispatchOptions.__annotations__)
        raise TypeError(f"dispatch has no option {wrong!r}. {hint}")
    if not is_message_class(type(message)):
        what = f"The class {message.__name__}" if isinstance(message, type) else _kind(message)
        raise InvalidMessage(f"{what} is not a message. {_instead_of(message)}.")
    if type(message) is Envelope:
        raise InvalidMessage("Dispatch envelope.message, with stamps= and id= if you need them.")
    if id is not None:
        _check_id(id)
    all_stamps = as_stamps(stamps) if stamps else ()
    if (parent := being_handled.get()) or correlation_id is not None:
        all_stamps = _with_cause(all_stamps, parent, correlation_id)
    if unique is not None or unique_for is not None:
        all_stamps += _uniqueness(unique, unique_for)
    if (delay is not None or at is not None) and (seconds := _seconds_to_wait(delay, at)):
        all_stamps += (DelayStamp(seconds=seconds),)
    if transport is not None:
        names = (transport,) if isinstance(transport, str) else tuple(transport)
        all_stamps += (TransportStamp(names=names),)
    if queue is not None:
        all_stamps += (QueueStamp(name=queue),)
    if routing_key is not None:
        all_stamps += (RoutingKeyStamp(key=routing_key),)
    return Envelope(message, id or new_id(), all_stamps, Status.PENDING if when else Status.SKIPPED)


def _instead_of(value: object) -> str:
    if is_message_class(value):
        return "Dispatch an instance of it"
    if callable(value) and not isinstance(value, type):
        return "Make it a @handler, and give the message that it takes"
    if isinstance(value, list | tuple):
        return "Dispatch several with dispatch_many, or as a Chain or a Batch"
    return "Dispatch a Message or a dataclass"


def _check_id(id: object) -> None:
    if not (isinstance(id, str) and id.isprintable() and 0 < len(id.encode()) <= MAX_ID_BYTES):
        raise InvalidMessage(f"A message id is printable text of 1 to {MAX_ID_BYTES} bytes.")


def _with_cause(
    stamps: tuple[Stamp, ...], parent: Envelope[Any] | None, correlation_id: str | None
) -> tuple[Stamp, ...]:
    causation_id = parent.id if parent else None
    if correlation_id is not None:
        _check_id(correlation_id)
        return (*stamps, CauseStamp(correlation_id=correlation_id, causation_id=causation_id))
    assert parent is not None
    return (CauseStamp(correlation_id=parent.correlation_id, causation_id=causation_id), *stamps)


def _uniqueness(key: object, duration: float | timedelta | None) -> tuple[Stamp, ...]:
    if key is False:
        return ()
    if not isinstance(key, str | int):
        raise InvalidMessage("unique= takes a key, as text or a number, or True to use the fields.")
    try:
        seconds = None if duration is None else max(to_seconds(duration), 0.001)
    except ValueError as error:
        raise InvalidMessage(f"unique_for= cannot be used: {error}.") from None
    return (UniqueStamp(key=None if key is True else ascii(str(key)), seconds=seconds),)


def _seconds_to_wait(delay: float | timedelta | None, at: datetime | None) -> float:
    if at is not None:
        if delay is not None:
            raise RoutingError("Give delay= or at=, not both.")
        if not isinstance(at, datetime) or at.utcoffset() is None:
            raise RoutingError("at= needs a datetime with a time zone, like datetime.now(UTC).")
        delay = max(at - datetime.now(UTC), timedelta(0))
    try:
        return to_seconds(delay or 0)
    except ValueError as error:
        raise RoutingError(f"Cannot delay the message: {error}.") from None


def as_stamps(stamps: Iterable[Stamp]) -> tuple[Stamp, ...]:
    checked = (stamps,) if isinstance(stamps, Stamp) else tuple(stamps)
    for stamp in checked:
        if not isinstance(stamp, Stamp):
            raise InvalidMessage(f"{_kind(stamp)} is not a stamp. Subclass messenger.Stamp.")
    return checked


def _kind(value: object) -> str:
    return f"A value of type {type(value).__name__}"
