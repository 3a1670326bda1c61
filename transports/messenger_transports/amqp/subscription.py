"""One channel that takes deliveries from one queue. Its delivery tags die with it."""

import asyncio
from collections import deque
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from messenger.transport import Delivery, Headers
from messenger_transports.amqp.connection import close_quietly, reply_text
from messenger_transports.amqp.topology import LADDER_HEADER_PREFIX

# Sent back to the broker, these would misroute a retry or get it dropped as a cycle.
_BROKER_HEADERS = frozenset(("x-death", "x-delivery-count", "x-acquired-count", "CC", "BCC"))
_BROKER_PREFIXES = ("x-first-death-", "x-last-death-", LADDER_HEADER_PREFIX)

_REJECTIONS = {
    "rejected": "A consumer rejected it.",
    "expired": "It expired in its queue.",
    "maxlen": "Its queue was full.",
    "delivery_limit": "It was delivered too many times and never settled; it may crash its worker.",
}


class Subscription:
    def __init__(self, channel: Channel, queue: str, *, browsing: bool = False) -> None:
        self.prefetch = 0
        self.arrived: deque[Delivery] = deque()
        self.changed = asyncio.Event()
        self.broken: str | None = None
        self._channel = channel
        self._queue = queue
        self._browsing = browsing
        self._consumer_tag: str | None = None
        # In the order of their tags. A browser keeps only the tags, so that its memory stays flat.
        self._unsettled: dict[int, Delivery | None] = {}
        self._last_tag = 0
        self._closed = channel.closing
        self._closed.add_done_callback(self._on_closed)
        channel.on_consumer_cancel_callbacks.add(self._on_cancelled)

    async def consume(self, prefetch: int) -> None:
        """A consumer keeps the prefetch that it began with, so a change takes a new consumer."""
        await self.cancel()
        await self._channel.basic_qos(prefetch_count=prefetch)
        consuming = await self._channel.basic_consume(self._queue, self._on_message)
        self._consumer_tag, self.prefetch = consuming.consumer_tag, prefetch

    async def cancel(self) -> None:
        tag, self._consumer_tag, self.prefetch = self._consumer_tag, None, 0
        if tag is not None:
            await self._channel.basic_cancel(tag)

    async def count_ready(self) -> int:
        declared = await self._channel.queue_declare(self._queue, passive=True)
        return declared.message_count or 0

    def take(self, limit: int) -> list[Delivery]:
        return [self.arrived.popleft() for _ in range(min(limit, len(self.arrived)))]

    async def settle(self, deliveries: Iterable[Delivery], *, requeue: bool) -> None:
        await self._settle({delivery.receipt for delivery in deliveries}, requeue)

    async def release_all(self) -> int:
        count = len(self._unsettled)
        await self._settle(set(self._unsettled), requeue=True)
        return count

    async def close(self) -> None:
        self._break("it was closed")
        await close_quietly(self._channel.close())

    async def _settle(self, tags: set[int], requeue: bool) -> None:
        """One frame for the oldest unbroken run, and one each for those behind a slow message."""
        tags &= self._unsettled.keys()
        run_end = 0
        for tag in self._unsettled:
            if tag not in tags:
                break
            run_end = tag
        for tag in tags:
            del self._unsettled[tag]
        send = self._channel.basic_nack if requeue else self._channel.basic_ack
        if run_end:
            await send(run_end, multiple=True, wait=False)
        for tag in sorted(tag for tag in tags if tag > run_end):
            await send(tag, multiple=False, wait=False)

    async def _on_message(self, message: DeliveredMessage) -> None:
        tag: int = message.delivery.delivery_tag  # type: ignore[union-attr,assignment]
        if self.broken:
            return
        if tag != self._last_tag + 1:
            # aiormq drops what comes for a cancelled consumer; our next ack would cover it.
            self._break("a delivery went missing")
            return
        properties = message.header.properties
        raw = properties.headers or {}
        delivery = Delivery(properties.message_id, message.body, _plain_headers(raw), tag)
        if self._browsing:
            delivery.rejection = _rejection(raw)
        self._last_tag = tag
        self._unsettled[tag] = None if self._browsing else delivery
        self.arrived.append(delivery)
        self.changed.set()

    def _on_cancelled(self, _: object) -> None:
        self._break("the broker cancelled the consumer, as it does when a queue is deleted")

    def _on_closed(self, closed: asyncio.Future[Any]) -> None:
        error = None if closed.cancelled() else closed.exception()
        self._break(reply_text(error) if error else "the channel was closed")

    def _break(self, reason: str) -> None:
        self.broken = self.broken or reason
        for delivery in filter(None, self._unsettled.values()):
            delivery.lost = True
        self._unsettled.clear()
        self.arrived.clear()
        self.changed.set()


def _plain_headers(raw: dict[str, Any]) -> Headers:
    return {
        key: value if type(value) is str else _plain(value)
        for key, value in raw.items()
        if key not in _BROKER_HEADERS and not key.startswith(_BROKER_PREFIXES)
    }


def _plain(value: Any) -> Any:
    """What JSON can hold and AMQP can send again unchanged. The rest becomes text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    return str(value)


def _rejection(raw: dict[str, Any]) -> tuple[str, datetime] | None:
    match raw.get("x-death"):
        case [{"reason": str(reason), "time": datetime() as when, "queue": str(queue)}, *_]:
            if ".delay.v1." in queue:
                return "Its queue did not exist when its delay ended.", when
            return f"RabbitMQ dead-lettered it. {_REJECTIONS.get(reason, reason)}", when
    return None
