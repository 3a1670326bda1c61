"""What a handler can ask about the message that it is handling."""

from hashlib import blake2b
from typing import Any, TypeVar, Unpack

from messenger.envelope import DispatchOptions, Envelope, Status, wrap
from messenger.errors import MessengerError
from messenger.message import wire_name

M = TypeVar("M")


class Context:
    """Annotate a handler's parameter with this class to be given one."""

    __slots__ = ("_follow_ons", "_handler", "envelope")

    def __init__(self, envelope: Envelope[Any], handler: str = "") -> None:
        self.envelope = envelope
        self._handler = handler
        self._follow_ons: list[Envelope[Any]] | None = []

    @property
    def id(self) -> str:
        """The message's id, the same on every attempt."""
        return self.envelope.id

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self.envelope.attempt

    def dispatch(self, message: M, **options: Unpack[DispatchOptions]) -> Envelope[M]:
        """Dispatch a message only if this handler succeeds, before its own is acknowledged.

        There is nothing to await. The id derives from the parent's, so it survives a redelivery.
        """
        if self._follow_ons is None:
            raise MessengerError("This handler has ended. Use bus.dispatch, not its context.")
        if options.get("id") is None:
            place = (self.id, self._handler, len(self._follow_ons), wire_name(type(message)))
            options["id"] = blake2b(repr(place).encode(), digest_size=16).hexdigest()
        envelope = wrap(message, **options)
        if envelope.status is Status.PENDING:
            self._follow_ons.append(envelope)
        return envelope

    def close(self) -> list[Envelope[Any]]:
        """Called as the handler ends; gives what it dispatched."""
        follow_ons, self._follow_ons = self._follow_ons or [], None
        return follow_ons
