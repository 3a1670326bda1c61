"""Stamps: typed facts about a message that ride on its envelope."""

from datetime import datetime
from typing import Annotated, Any, ClassVar
from weakref import WeakValueDictionary

from pydantic import AfterValidator, BaseModel, ConfigDict

from messenger.message import LOSSLESS_JSON, import_path
from messenger.units import Duration

# A name that arrives on the wire picks among classes already defined; it never imports one.
_defined: WeakValueDictionary[str, type[Stamp]] = WeakValueDictionary()


class Stamp(BaseModel):
    """Subclass it to send your own facts along with a message: a tenant, a trace, a user.

    `class Tenant(Stamp, name="tenant")` sets the name on the wire, by default the import path.
    """

    model_config = ConfigDict(frozen=True, defer_build=True) | LOSSLESS_JSON
    __wire_name__: ClassVar[str]

    def __init_subclass__(cls, *, name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__wire_name__ = name or import_path(cls)
        _defined[cls.__wire_name__] = cls


class LocalStamp(Stamp):
    """A stamp that stays in this process."""


class DelayStamp(LocalStamp):
    """The message is not to be handled for this many seconds."""

    seconds: Duration


class TransportStamp(LocalStamp):
    """Send to these transports, whatever the routing says. With none, handle the message now."""

    names: tuple[str, ...]


class QueueStamp(LocalStamp):
    """Send to this one of the transport's queues."""

    name: str


class RoutingKeyStamp(LocalStamp):
    """The routing key, on a transport that publishes to an exchange."""

    key: str


class HeadersStamp(LocalStamp):
    """Plain headers: those to send, and in a worker those that came."""

    headers: dict[str, str | int | bool]


class SentStamp(LocalStamp):
    """This transport has confirmed the message."""

    transport: str


class ReceivedStamp(LocalStamp):
    """A worker took the message from this queue."""

    transport: str
    queue: str


class HandledStamp(LocalStamp):
    """This handler ran and returned `result`."""

    handler: str
    result: Any


class CauseStamp(LocalStamp):
    """Where the message comes from. It travels as two plain headers."""

    correlation_id: str | None = None
    causation_id: str | None = None


class DetourStamp(LocalStamp):
    """The message does not go straight to its transports."""


class UniqueStamp(DetourStamp):
    """Refuse the message while another of its type with this key is queued or running."""

    key: str | None
    """None: its body is the key."""
    seconds: float | None = None


class HoldStamp(DetourStamp):
    """This `plans.Holder` takes the message in place of its transports."""

    holder: Any


class TurnsStamp(LocalStamp):
    """When its turn is, under each rate limit for which it has waited."""

    turns: dict[str, float]


class ChainStamp(LocalStamp):
    """It is a step of a chain."""


class BatchStamp(LocalStamp):
    """It is this member of this `BatchStatus`, or else one of its callbacks."""

    batch: Any
    member: int | None


class ListenerStamp(Stamp, name="messenger.listener"):
    """This copy of the message is for one queued handler."""

    handler: str


class ScheduledStamp(Stamp, name="messenger.scheduled"):
    """This schedule sent the message for this tick."""

    schedule: str
    at: datetime


def _cut(text: str) -> str:
    return text.encode(errors="backslashreplace")[:600].decode(errors="ignore")


class Failure(Stamp, name="messenger.failure"):
    """What failed for good in a chain or a batch, and why."""

    id: str
    type: Annotated[str, AfterValidator(_cut)]
    error: Annotated[str, AfterValidator(_cut)]
    attempts: int = 1


class UnknownStamp(Stamp):
    """A stamp that arrived with no class here to read it. It is passed on as it came."""

    name: str
    data: dict[str, Any]


def travelling_stamp_class(name: str) -> type[Stamp] | None:
    found = _defined.get(name)
    return None if found is None or issubclass(found, LocalStamp) else found
