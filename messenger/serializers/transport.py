"""A transport that translates all that passes through another."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, cast

from messenger.errors import TransportError
from messenger.serializers.translation import Translation
from messenger.transport import Cursor, Delivery, Packet, Receiver, Transport


class _Wrapper:
    """Has exactly the public names of what it wraps, so that it has the same capabilities.

    They are copied, as `isinstance` on a protocol does not consult `__getattr__`.
    """

    def __init__(self, inner: Any, translation: Translation) -> None:
        self._inner = inner
        self._translation = translation
        for name in dir(inner):
            if not name.startswith("_"):
                own = getattr(self, f"_own_{name}", None)
                setattr(self, name, own or self._passed_on(getattr(inner, name)))

    def _passed_on(self, attribute: Any) -> Any:
        return attribute


class _Receiver(_Wrapper):
    async def _own_receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        deliveries: list[Delivery] = await self._inner.receive(limit, prefetch=prefetch, wait=wait)
        for delivery in deliveries:
            self._translation.incoming(delivery)
        return deliveries


class _Looking(_Wrapper):
    """Whichever method gives parked messages, or a cursor over them, gives them translated."""

    def _passed_on(self, attribute: Any) -> Any:
        return partial(self._look, attribute) if iscoroutinefunction(attribute) else attribute

    async def _look(self, method: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        found = await method(*args, **kwargs)
        if hasattr(found, Cursor.read.__name__):
            return _Looking(found, self._translation)
        for each in found if isinstance(found, list) else [found]:
            if isinstance(each, Delivery):
                self._translation.parked(each)
        return found


class _Transport(_Looking):
    async def _own_send(
        self, packets: Sequence[Packet], timeout: float
    ) -> list[TransportError | None]:
        refused: dict[int, TransportError] = {}
        translated = []
        for index, packet in enumerate(packets):
            try:
                translated.append(self._translation.outgoing(packet))
            except TransportError as error:
                refused[index] = error
        results = iter(await self._inner.send(translated, timeout) if translated else ())
        return [refused.get(index) or next(results) for index in range(len(packets))]

    def _own_try_send(self, packet: Packet, timeout: float) -> bool:
        return bool(self._inner.try_send(self._translation.outgoing(packet), timeout))

    async def _own_receiver(self, queue: str) -> Receiver:
        return cast(Receiver, _Receiver(await self._inner.receiver(queue), self._translation))


def translated(transport: Transport, translation: Translation) -> Transport:
    return cast(Transport, _Transport(transport, translation))
