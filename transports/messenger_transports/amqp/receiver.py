"""Consuming a work queue, and paging through a parked one."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from messenger.errors import TransportError, TransportUnavailable
from messenger.threads import wait_for_event
from messenger.transport import Delivery
from messenger_transports.amqp.connection import Connection
from messenger_transports.amqp.declarer import Declarer
from messenger_transports.amqp.subscription import Subscription

_BRIEFLY = 0.01
_PATIENCE = 2.0


class AmqpReceiver:
    def __init__(self, connection: Connection, declarer: Declarer, queue: str) -> None:
        self._connection = connection
        self._declarer = declarer
        self._queue = queue
        self._subscription: Subscription | None = None
        self._stopped = False
        self._changing = asyncio.Lock()

    async def subscribe(self) -> Subscription:
        async with self._connection.asking():
            # Delays too: a clash should stop the worker now, and the first retry should be prompt.
            await self._declarer.ensure(self._connection, delays=True)
            self._subscription = Subscription(await self._connection.channel(), self._queue)
        return self._subscription

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        if self._stopped:
            return self._subscription.take(limit) if self._subscription else []
        subscription = self._subscription or await self.subscribe()
        try:
            if subscription.prefetch != prefetch and not subscription.broken:
                async with self._connection.asking(), self._changing:
                    if not self._stopped:
                        await subscription.consume(prefetch)
            if not await self._arrival(subscription, wait or _BRIEFLY) and not wait:
                await self._wait_unless_empty(subscription)
            if subscription.broken:
                raise TransportUnavailable(f"RabbitMQ stopped delivering: {subscription.broken}.")
        except TransportError:
            self._subscription = None
            self._declarer.forget()
            await subscription.close()
            raise
        return subscription.take(limit)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(deliveries, requeue=False)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(deliveries, requeue=True)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """The connection is the lease."""

    async def stop(self) -> None:
        self._stopped = True
        if (subscription := self._subscription) and not subscription.broken:
            subscription.changed.set()
            async with self._connection.asking(), self._changing:
                await subscription.cancel()

    async def close(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription and not subscription.broken:
            with suppress(TransportError):
                async with self._connection.asking(_PATIENCE):
                    await subscription.cancel()
                    await subscription.release_all()
                    # A channel passes acks to a quorum queue in its own time, and not once closed.
                    await subscription.count_ready()
        if subscription:
            await subscription.close()

    async def _arrival(self, subscription: Subscription, seconds: float) -> bool:
        """False if the time ran out with no news."""
        if not (subscription.arrived or subscription.broken or self._stopped):
            subscription.changed.clear()
            await wait_for_event(subscription.changed, seconds)
        return bool(subscription.arrived or subscription.broken or self._stopped)

    async def _wait_unless_empty(self, subscription: Subscription) -> None:
        """Silence may only mean a slow broker, so ask it.

        Twice, because a message that had just left the queue arrives behind the first answer.
        """
        empty_answers = 0
        while empty_answers < 2 and not await self._arrival(subscription, 0):
            async with self._connection.asking():
                is_empty = await subscription.count_ready() == 0
            if is_empty:
                empty_answers += 1
            elif not await self._arrival(subscription, _PATIENCE):
                return  # They are not for us: another consumer is the queue's single active one.

    async def _settle(self, deliveries: Sequence[Delivery], *, requeue: bool) -> None:
        # A delivery that is not lost belongs to the current subscription.
        held = [delivery for delivery in deliveries if not delivery.lost]
        if held and self._subscription:
            async with self._connection.asking():
                await self._subscription.settle(held, requeue=requeue)


class AmqpCursor:
    """Holds what it has read unacknowledged, which is the only way to look into a queue."""

    def __init__(self, connection: Connection, queue: str, count: int) -> None:
        self._connection = connection
        self._queue = queue
        self._unread = count
        self._subscription: Subscription | None = None

    async def read(self, limit: int) -> list[Delivery]:
        if self._unread <= 0:
            return []
        async with self._connection.asking():
            if self._subscription is None:
                channel = await self._connection.channel()
                self._subscription = Subscription(channel, self._queue, browsing=True)
            subscription = self._subscription
            # A consumer that acknowledges nothing is sent its prefetch and no more: one page.
            if wanted := min(limit, self._unread, await subscription.count_ready()):
                await subscription.consume(wanted)
                while (had := len(subscription.arrived)) < wanted and not subscription.broken:
                    subscription.changed.clear()
                    await wait_for_event(subscription.changed, _PATIENCE)
                    if len(subscription.arrived) == had and not await subscription.count_ready():
                        break  # Somebody else took the rest.
                await subscription.cancel()
        if subscription.broken:
            raise TransportUnavailable(f"RabbitMQ stopped delivering: {subscription.broken}.")
        page = subscription.take(limit)
        self._unread -= len(page)
        return page

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        if self._subscription and deliveries:
            async with self._connection.asking():
                await self._subscription.settle(deliveries, requeue=False)
                await self._subscription.count_ready()  # Fails if the channel took no notice.

    async def close(self) -> None:
        if (subscription := self._subscription) is None:
            return
        with suppress(TransportError):
            async with self._connection.asking():
                # The broker requeues in its own time, and the next look should find them all.
                expected = await subscription.count_ready() + await subscription.release_all()
                deadline = monotonic() + _PATIENCE
                while await subscription.count_ready() < expected and monotonic() < deadline:
                    await asyncio.sleep(_BRIEFLY)
        await subscription.close()
