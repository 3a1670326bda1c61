"""One channel that takes deliveries from one queue. Its delivery tags die with it."""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from datetime import datetime
from itertools import groupby, takewhile
from time import monotonic
from typing import Any

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from messenger.threads import wait_for_event
from messenger.transport import AS_SENT, UNCOUNTED, Delivery, Headers
from messenger_transports.amqp.connection import close_quietly, reply_text
from messenger_transports.amqp.topology import LADDER_HEADER_PREFIX

# Sent back to the broker, these would misroute a retry or get it dropped as a cycle.
_BROKER_HEADERS = frozenset(("x-death", "x-delivery-count", "x-acquired-count", "CC", "BCC"))
_BROKER_PREFIXES = ("x-first-death-", "x-last-death-", LADDER_HEADER_PREFIX)

_LONGEST_WIND_DOWN = 1.0
_SETTLING_TIME = 0.1
_QUIET = 4.0

_TIMEOUT_ADVICE = (
    "a message went unacknowledged for longer than the broker's `consumer_timeout`. Raise that in "
    "rabbitmq.conf, or give the handler a shorter `timeout`, or split its work"
)

_REJECTIONS = {
    "rejected": "A consumer rejected it.",
    "expired": "It expired in its queue.",
    "maxlen": "Its queue was full.",
    "delivery_limit": "It reached its queue's delivery limit.",
}


class _Undelayed(Delivery):
    __slots__ = ()

    def ready_at(self) -> float:
        return AS_SENT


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
        self._handovers = [0]  # The last tag before each consumer that still has any unsettled.
        self._credit = 0  # How many more the broker may send to the current consumer.
        self._settled_at = 0.0
        self._changing = asyncio.Lock()
        self._closed = channel.closing
        self._closed.add_done_callback(self._on_closed)
        channel.on_consumer_cancel_callbacks.add(self._on_cancelled)

    async def consume(self, prefetch: int) -> None:
        """Let this many go unsettled; with 0, take no more. Any change takes a new consumer."""
        async with self._changing:
            if self._consumer_tag is not None:
                await self._cancel(self._consumer_tag)
            self._consumer_tag, self.prefetch = None, prefetch
            self._credit = prefetch
            oldest = next(iter(self._unsettled), self._last_tag)
            self._handovers = [tag for tag in self._handovers if tag >= oldest] + [self._last_tag]
            if prefetch:
                await self._channel.basic_qos(prefetch_count=prefetch)
                consuming = await self._channel.basic_consume(self._queue, self._on_message)
                self._consumer_tag = consuming.consumer_tag

    async def arrival(self, seconds: float) -> bool:
        """Wait for one more message. False if none came."""
        last_tag = self._last_tag
        if not self.broken:
            self.changed.clear()
            await wait_for_event(self.changed, seconds)
        return self._last_tag > last_tag

    async def count_ready(self) -> int:
        declared = await self._channel.queue_declare(self._queue, passive=True)
        return declared.message_count or 0

    async def is_drained(self) -> bool:
        """Asked twice, as a message that has just left the queue comes behind the first answer."""
        last_tag = self._last_tag
        is_empty = not await self.count_ready() and not await self.count_ready()
        return is_empty and self._last_tag == last_tag

    def may_be_deaf(self) -> bool:
        """When a quorum queue is deleted and declared again, RabbitMQ 3 moves its consumers over
        without a word, and then swallows as many messages as each had been sent before."""
        version = str(self._channel.connection.server_properties.get("version"))
        is_quiet = not self._unsettled and monotonic() > self._settled_at + _QUIET
        return version.startswith("3.") and self._last_tag > 0 and is_quiet

    def take(self, limit: int) -> list[Delivery]:
        return [self.arrived.popleft() for _ in range(min(limit, len(self.arrived)))]

    async def settle(self, deliveries: Iterable[Delivery], *, requeue: bool) -> None:
        await self._settle({delivery.receipt for delivery in deliveries}, requeue)

    async def release_all(self) -> int:
        count = len(self._unsettled)
        await self._settle(set(self._unsettled), requeue=True)
        return count

    async def close(self) -> None:
        if not self.broken:
            # A channel holds acks back from a busy quorum queue, and drops them when it closes.
            await asyncio.sleep(self._settled_at + _SETTLING_TIME - monotonic())
        self._break("it was closed")
        await close_quietly(self._channel.close())

    async def _cancel(self, consumer_tag: str) -> None:
        """A quorum queue puts back, out of order, what is on its way to a cancelled consumer.

        So with acks held back, wait until it has been sent all that it can be sent.
        """
        deadline = monotonic() + _LONGEST_WIND_DOWN
        while self._credit > 0 and monotonic() < deadline:
            if not await self.arrival(0.002) and await self.is_drained():
                break
        await self._channel.basic_cancel(consumer_tag)
        await self.count_ready()  # Whatever did come back is in the queue once this is answered.

    async def _settle(self, tags: set[int], requeue: bool) -> None:
        """One frame for the oldest unbroken run, and one each for those behind a slow message."""
        async with self._changing:
            tags &= self._unsettled.keys()
            run = list(takewhile(tags.__contains__, self._unsettled))
            for tag in tags:
                del self._unsettled[tag]
                self._credit += tag > self._handovers[-1]
            send = self._channel.basic_nack if requeue else self._channel.basic_ack
            for last in self._requeue_points(run) if requeue else run[-1:]:
                await send(last, multiple=True, wait=False)
            for tag in sorted(tags.difference(run)):
                await send(tag, multiple=False, wait=False)
            if tags:
                self._settled_at = monotonic()

    def _requeue_points(self, run: list[int]) -> list[int]:
        """A quorum queue keeps the order of a few of one consumer's messages, and no more."""
        groups = groupby(run, lambda tag: (bisect_left(self._handovers, tag), tag // 32))
        return [max(group) for _, group in groups]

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
        kind = Delivery if "x-death" in raw else _Undelayed
        delivery = kind(properties.message_id, message.body, _plain_headers(raw), tag)
        if properties.message_type:
            delivery.headers.setdefault("type", properties.message_type)
        if self._browsing:
            delivery.rejection = _rejection(raw)
        elif message.redelivered:
            count = raw.get("x-delivery-count")
            delivery.returns = count if type(count) is int and count > 0 else UNCOUNTED
        self._last_tag = tag
        self._credit -= 1
        self._unsettled[tag] = None if self._browsing else delivery
        self.arrived.append(delivery)
        self.changed.set()

    def _on_cancelled(self, _: object) -> None:
        reason = "the broker cancelled the consumer, as it does when a queue is deleted"
        # RabbitMQ 4.3 enforces its timeout in this way, and gives no reason.
        self._break(f"{reason}, or when {_TIMEOUT_ADVICE}" if self._unsettled else reason)

    def _on_closed(self, closed: asyncio.Future[Any]) -> None:
        error = None if closed.cancelled() else closed.exception()
        reason = reply_text(error) if error else "the channel was closed"
        is_timeout = "acknowledgement" in reason and "timed out" in reason
        self._break(_TIMEOUT_ADVICE if is_timeout else reason)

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
