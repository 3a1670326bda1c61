"""Other programs' formats. A serializer is any object with `encode` and `decode`."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from messenger.transport import Headers

__all__ = ["RawMessage", "Serializer"]


@dataclass(frozen=True, slots=True)
class RawMessage:
    """In Messenger's form, the body is the fields as JSON and the header `type` is the name."""

    body: bytes
    headers: Headers = field(default_factory=dict)
    id: str | None = None


@runtime_checkable
class Serializer(Protocol):
    """Both methods must be quick, and safe to call from several threads."""

    def encode(self, message: RawMessage) -> RawMessage:
        """From Messenger's form to the other. A retry or replay does not come this way again."""

    def decode(self, message: RawMessage) -> RawMessage:
        """And back. The headers that it gives are added. If it raises, the message is parked."""
