"""The lifecycle events of one queue's messages."""

from typing import Any, Self

from messenger.envelope import Envelope
from messenger.events import (
    MessageEvent,
    MessageFailed,
    MessageHandled,
    MessageReceived,
    MessageRetried,
)
from messenger.handlers.host import Host
from messenger.handlers.lifecycle import Lifecycle
from messenger.message import wire_name
from messenger.worker.outcome import Kind, Outcome

_ENDINGS: dict[Kind, type[MessageEvent]] = {
    Kind.HANDLED: MessageHandled,
    Kind.RETRY: MessageRetried,
    Kind.FAILED: MessageFailed,
}


class Herald:
    def __init__(self, lifecycle: Lifecycle, transport: str, host: Host) -> None:
        self._lifecycle = lifecycle
        self._transport = transport
        self._host = host
        kinds: list[type[MessageEvent]] = [MessageReceived, *_ENDINGS.values()]
        self._heard = set(filter(lifecycle.is_heard, kinds))

    @classmethod
    def if_heard(cls, lifecycle: Lifecycle, transport: str, host: Host) -> Self | None:
        herald = cls(lifecycle, transport, host)
        return herald if herald._heard else None

    async def received(self, envelope: Envelope[Any]) -> None:
        message = envelope.message
        name = wire_name(type(message))
        await self._tell(MessageReceived, envelope.id, name, envelope.attempt, message=message)

    async def ended(self, outcome: Outcome, message: object) -> None:
        facts = {"error": outcome.error, "delay": outcome.delay, "seconds": outcome.seconds}
        kind = _ENDINGS.get(outcome.kind)
        await self._tell(kind, outcome.id, outcome.type, outcome.attempt, message=message, **facts)

    async def _tell(
        self, kind: type[MessageEvent] | None, id: str, name: str, attempt: int, **facts: Any
    ) -> None:
        if kind is not None and kind in self._heard:
            event = kind.model_construct(
                id=id, type=name, transport=self._transport, attempt=attempt, **facts
            )
            await self._lifecycle.announce(event, self._host)
