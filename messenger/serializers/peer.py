"""What the serializers for other frameworks do beyond `Serializer`."""

from abc import ABC, abstractmethod

from messenger import headers as wire
from messenger.serializers import RawMessage
from messenger.transport import Headers


class Peer(ABC):
    """A framework whose workers may share a queue, and so a message's attempts, with ours."""

    @abstractmethod
    def encode(self, message: RawMessage) -> RawMessage: ...

    @abstractmethod
    def decode(self, message: RawMessage) -> RawMessage: ...

    @abstractmethod
    def fields(self, message: RawMessage, message_class: type) -> bytes:
        """The JSON of a decoded message, now that its class is known."""

    @abstractmethod
    def with_retries(self, headers: Headers, retries: int) -> Headers:
        """The headers of a message that goes back, telling its workers the count so far."""


def state_after(headers: Headers, retries: object, due: int | None = None) -> Headers:
    """Our state header, with what the other framework has counted or wants waited for."""
    state = wire.read_state(headers)
    if type(retries) is int and retries >= state.attempt:
        state = state.but(attempt=retries + 1)
    return wire.with_state({}, state.but(due=due) if due else state)
