"""Telling listeners what the bus is doing. Nothing that they do or raise changes it."""

import logging
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from messenger.envelope import Envelope, new_id
from messenger.events import LifecycleEvent, MessageSent
from messenger.handlers.attempt import Attempt
from messenger.handlers.handler import Handler
from messenger.handlers.host import Host
from messenger.link import Link

logger = logging.getLogger("messenger")

_is_announcing = ContextVar("messenger.announcing", default=False)


class Notify(Protocol):
    async def __call__(self, envelope: Envelope[Any], attempt: Attempt) -> None: ...


class Lifecycle:
    def __init__(self, handlers: Sequence[Handler], notify: Notify) -> None:
        self._handlers = handlers
        self._notify = notify
        self.watches_sends = self.is_heard(MessageSent)

    def is_heard(self, kind: type[LifecycleEvent]) -> bool:
        return any(handler.distance_to(kind) is not None for handler in self._handlers)

    async def announce(self, event: LifecycleEvent, host: Host) -> None:
        if _is_announcing.get():  # A listener that sends must not hear itself for ever.
            return
        token = _is_announcing.set(True)
        attempt = Attempt(host, outlives_errors=host.home is not None)
        try:
            await self._notify(Envelope(event, new_id()), attempt)
        finally:
            _is_announcing.reset(token)
        for error in attempt.errors.values():
            logger.error("A listener of %s failed.", type(event).__name__, exc_info=error)

    async def sent(
        self, id: str, name: str, message: object, links: Sequence[Link], host: Host
    ) -> None:
        for link in links:
            event = MessageSent(id=id, type=name, transport=link.name, message=message)
            await self.announce(event, host)
