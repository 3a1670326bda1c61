"""The port that a backend implements: queues of bytes and headers, worked in batches.

A backend stores, delays and hands out packets. It never decodes, retries or dead-letters one:
to it, a retry is a send with a delay, and a dead letter is a send to another queue.

Every coroutine here runs on the process's one I/O loop, and may be called again before an earlier
call has returned. Failures are `TransportError`s: `TransportUnavailable` where trying again
later may help.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar, runtime_checkable

from pydantic import BeforeValidator, Field

from messenger.dsn import Dsn
from messenger.errors import ConfigurationError, TransportError
from messenger.schema import Dialect, StrictModel, validate
from messenger.units import Duration

Headers = dict[str, Any]

UNCOUNTED = -1
"""As a delivery's `returns`: it has been out before, and the broker does not say how often."""

AS_SENT = 0.0
"""As a delivery's `ready_at`: it was not delayed, and the broker does not say when it came."""


def dead_letter_queue(queue: str) -> str:
    """Each work queue has this one beside it. A backend must be able to send to and browse it."""
    return f"{queue}.dlq"


def suspect_queue(queue: str) -> str:
    """And this one, for messages that may be killing workers. A backend that reports `returns`
    must be able to send to it, count it and receive from it, with no delays."""
    return f"{queue}.suspects"


def with_companions(queue: str) -> tuple[str, ...]:
    return queue, dead_letter_queue(queue), suspect_queue(queue)


def load_headers(text: str | bytes) -> Headers:
    """For backends that store headers as JSON. What is unreadable is handed on, to be parked."""
    try:
        return dict(json.loads(text))
    except ValueError, TypeError, RecursionError:
        return {"unreadable-headers": repr(text)}


@dataclass(slots=True)
class Packet:
    """A message on its way to a broker."""

    id: str
    body: bytes
    headers: Headers
    queue: str | None = None
    """This queue and no other. With None: by `routing_key` if the backend routes, else the
    transport's first queue."""
    routing_key: str | None = None
    delay: float = 0
    """Seconds that must pass before it is handed out."""
    leeway: float = 0
    """Seconds that the backend may add to the delay, if that is cheaper for it."""
    spare_bytes: int = 0
    """How much its headers may yet grow. Refuse it now if it could not then be parked."""
    subject: str = ""
    """The name of the message that it carries: its routing key, if nothing else gives one."""


@dataclass(slots=True, eq=False)
class Delivery:
    """A message that a broker has handed out."""

    id: str | None
    """None if it came from a client that sets no id."""
    body: bytes
    headers: Headers
    receipt: Any = None
    """Whatever the backend needs in order to settle it."""
    returns: int = 0
    """How often it came back unsettled before this. Releases need not be told apart."""
    lost: bool = False
    """Set by the backend on learning that the broker has taken it back."""
    rejection: tuple[str, datetime] | None = None
    """Why and when, if it was the broker that put it in a dead-letter queue."""
    problem: str | None = None
    """Why it has to be parked unread, if a serializer has found a reason."""

    def ready_at(self) -> float | None:
        """When it fell due, in seconds since the epoch. A backend that can tell overrides this."""
        return None


@dataclass(frozen=True)
class Counts:
    """The messages in one queue. None is what the broker cannot tell."""

    ready: int | None
    delayed: int | None
    in_flight: int | None
    oldest: float | None = field(default=None, compare=False)
    """Seconds for which the oldest ready message has been ready. None if there is none, too."""


class Receiver(Protocol):
    """One worker's hold on one queue.

    Nobody else is handed a delivery while it is held. If the worker dies, it is handed out again.
    Settling a delivery that is `lost` does nothing.
    """

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        """Up to `limit` messages, oldest first, as soon as there is one.

        Gives none after `wait` seconds. With a `wait` of 0, none means that none is ready.
        A broker that pushes should let no more than `prefetch` go unsettled. With a
        `prefetch` of 0, take nothing more from the broker, and give what had already arrived.
        """

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        """Remove them for good."""

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        """Hand them back untouched, to be received again at once."""

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """Keep them for one more lease."""

    async def stop(self) -> None:
        """Take no more from the broker. Settling goes on.

        From now on `receive`, even one under way, gives only what had already arrived here.
        """

    async def close(self) -> None:
        """Let go. Whatever is still unsettled comes back, within one lease."""


class Transport(Protocol):
    """Built from a `TransportConfig`, with no I/O. It connects on first use, and after a loss."""

    @property
    def queues(self) -> Sequence[str]:
        """The work queues. Empty if the transport only publishes."""

    @property
    def lease(self) -> float | None:
        """Seconds for which a delivery is held without `extend`. None: as long as we live."""

    @property
    def max_delay(self) -> float:
        """The longest delay of one send. The core makes longer ones out of several."""

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        """Try once, within `timeout`, to store the packets in order.

        For each: None once the broker has confirmed it, `OutcomeUnknown` if it may have arrived,
        any other error if it did not. Raising says that none of them did.
        """

    async def receiver(self, queue: str) -> Receiver:
        """Connect, ready to take messages from one of `queues`, or from its suspects."""

    async def close(self) -> None:
        """Disconnect. A later call connects again."""


@runtime_checkable
class CanSetUp(Protocol):
    async def setup(self) -> None:
        """Create all that the transport needs, even under `auto_setup: false`. Safe to repeat."""


@runtime_checkable
class CanPrintSql(Protocol):
    def setup_sql(self) -> list[str]:
        """The statements of `setup`, for the user's own migrations. Needs no connection."""


@runtime_checkable
class CanReportRisks(Protocol):
    async def risks(self) -> list[str]:
        """A sentence for each way in which the server, as it is set, can lose a message."""


@runtime_checkable
class CanRoute(Protocol):
    def queues_for(self, packet: Packet) -> list[str]:
        """Which of `queues` a packet that names none would reach. Needs no connection."""


@runtime_checkable
class CanCount(Protocol):
    async def count(self, queue: str) -> Counts: ...


@runtime_checkable
class CanPurge(Protocol):
    async def purge(self, queue: str) -> int:
        """Delete the waiting messages, delayed ones too where it can, and say how many."""


class Cursor(Protocol):
    """One pass over the messages that were in a queue when the pass began."""

    async def read(self, limit: int) -> list[Delivery]:
        """The next few, oldest first. None at the end."""

    async def remove(self, deliveries: Sequence[Delivery]) -> None: ...

    async def close(self) -> None:
        """Leave all that were not removed as they were."""


@runtime_checkable
class CanBrowse(Protocol):
    async def browse(self, queue: str) -> Cursor: ...


Position = tuple[int, int]
"""Where a message is in its queue: two numbers, from 0, that only its backend understands."""


@dataclass(frozen=True)
class Sieve:
    """Which messages may be wanted. One with no id always passes; others may pass too."""

    ids: Sequence[str] = ()
    """If there are any, its id is one of them."""
    words: Sequence[str] = ()
    """Each, in any case, is anywhere in its id or headers, or in its body with no letter or digit
    on either side but an escape's. They hold a-z and 0-9 and, between those, `_.@-`."""
    newest_first: bool = False
    after: Position | None = None
    """Begin past this."""


class SiftingCursor(Cursor, Protocol):
    """A read looks at only so many, to keep the server free. So it may give none before the end."""

    def reached(self) -> Position | None:
        """How far the reads so far have looked. None once they have come to the end."""

    def position_of(self, delivery: Delivery) -> Position:
        """Of one from the latest read."""


@runtime_checkable
class CanSift(Protocol):
    async def sift(self, queue: str, sieve: Sieve) -> SiftingCursor:
        """Like `browse`, with the server doing the searching. It disturbs no other reader."""


@runtime_checkable
class CanSendBlocking(Protocol):
    def try_send(self, packet: Packet, timeout: float) -> bool:
        """Send on the calling thread, whichever that is, to spare it a hop to the I/O loop.

        True once confirmed. False if nothing was stored and `send` has to do it.
        Raises the errors that `send` returns.
        """


def _keyed(queues: object) -> object:
    if queues is False:
        return {}
    if isinstance(queues, str):
        return {queues: None}
    is_names = isinstance(queues, list | tuple) and all(isinstance(name, str) for name in queues)
    return dict.fromkeys(queues) if is_names else queues  # type: ignore[call-overload]


Q = TypeVar("Q")
Queues = Annotated[dict[str, Q], BeforeValidator(_keyed)]


class TransportOptions(StrictModel):
    """The `options` that every backend takes. A backend subclasses it to add its own."""

    auto_setup: bool = True
    lease: Duration = Field(default=30, gt=0)
    queues: Queues[StrictModel] | None = None


@dataclass(frozen=True)
class TransportConfig:
    """One entry under `transports:`, as its backend gets it."""

    name: str
    dsn: Dsn
    app_name: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    root: Path = field(default_factory=Path.cwd)
    """Where relative paths start."""
    dialect: Dialect = "python"
    serializer: Any = "json"
    """The format on the wire: `json`, `symfony`, `celery`, or the user's own."""
    default_type: str | None = None
    """The wire name of messages that arrive with none."""

    def parse[Options: TransportOptions](self, model: type[Options]) -> Options:
        """The options, overridden by the DSN's query."""
        merged = dict(self.options)
        for key, value in self.dsn.query.items():
            both_nested = isinstance(value, dict) and isinstance(merged.get(key), Mapping)
            merged[key] = {**merged[key], **value} if both_nested else value
        return validate(model, merged, self.dialect, ("transports", self.name, "options"))

    def queue_names(self, options: TransportOptions) -> list[str]:
        """The queues that the options declare, or else one named after the transport."""
        if options.queues is not None:
            names = list(options.queues)
        else:
            names = [f"{self.app_name}.{self.name}" if self.app_name else self.name]
        for name in names:
            if dead_letter_queue(name) in names:
                raise self.error(f"{dead_letter_queue(name)!r} is {name!r}'s dead-letter queue")
            if suspect_queue(name) in names:
                raise self.error(f"{suspect_queue(name)!r} is where {name!r} keeps its suspects")
        return names

    def server_queue_names(self, options: TransportOptions) -> list[str]:
        """The same, for a server that has nothing but queues to send to."""
        if options.queues is None:
            self.require_app_name()
        if not (names := self.queue_names(options)):
            raise self.error("this transport has no exchange, so it needs a queue", "options")
        return names

    def lease(self) -> float:
        """`options.lease`, whatever the backend makes of it."""
        given = self.dsn.query.get("lease") or self.options.get("lease")
        return validate(TransportOptions, {"lease": given}, self.dialect).lease

    def require_app_name(self) -> str:
        if not self.app_name:
            raise self.error(
                "add a top-level `name`, such as `name: shop`. It prefixes what Messenger creates "
                "on the server, so that two services never share a queue by accident"
            )
        return self.app_name

    def missing_driver(self, error: ImportError, scheme: str, extra: str) -> ConfigurationError:
        problem = f"{scheme}:// needs {error.name}. Install messenger-py with its `{extra}` extra"
        return self.error(problem, "dsn")

    def error(self, problem: str, *path: str) -> ConfigurationError:
        return ConfigurationError(problem, ("transports", self.name, *path))
