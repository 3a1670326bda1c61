"""A parked message as users see it, and where it is parked."""

from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from urllib.parse import quote, unquote

from messenger import headers as wire
from messenger.errors import UndecodableMessage
from messenger.transport import Delivery


@dataclass(frozen=True)
class Place:
    """A queue that holds parked messages."""

    transport: str
    queue: str
    owner: str
    """The work queue that it belongs to, or is."""
    is_searchable: bool
    """Or else it can only be read from the front, which hides those from others."""


@dataclass(frozen=True)
class FailedMessage:
    id: str
    type: str | None
    transport: str
    """Where it failed, and where a replay sends it."""
    queue: str
    attempts: int
    error: str
    failed_at: datetime | None
    handlers: tuple[str, ...]
    traceback: str = field(repr=False)
    body: bytes = field(repr=False)
    batch: str | None = None
    """The id of the batch that it is a member of."""

    @property
    def ref(self) -> str:
        """Names this one failure. Its other handlers' copies, and its replay, share only its id."""
        facts = repr((self.transport, self.queue, self.handlers, self.failed_at))
        digest = blake2b(facts.encode(), digest_size=6).hexdigest()
        return f"{digest}.{quote(self.id, safe='', errors='backslashreplace')}"


def id_in(ref: str) -> str:
    return unquote(ref.partition(".")[2])


def read_parked(delivery: Delivery, place: Place) -> FailedMessage:
    name = delivery.headers.get(wire.TYPE)
    failure = wire.read_failure(delivery.headers)
    reason, rejected_at = delivery.rejection or ("No reason was recorded.", None)
    return FailedMessage(
        # With no id of its own it needs one that is the same at the next look.
        id=delivery.id or blake2b(repr(name).encode() + delivery.body, digest_size=16).hexdigest(),
        type=name if isinstance(name, str) else None,
        transport=failure.transport if failure else place.transport,
        queue=failure.queue if failure else place.owner,
        attempts=failure.attempts if failure else 0,
        error=failure.error if failure else reason,
        failed_at=failure.failed_at if failure else rejected_at,
        handlers=failure.handlers if failure else (),
        traceback=failure.traceback if failure else "",
        body=delivery.body,
        batch=_batch_of(delivery),
    )


def _batch_of(delivery: Delivery) -> str | None:
    try:
        state = wire.read_state(delivery.headers)
    except UndecodableMessage:
        return None
    return state.batch if state.member else None
