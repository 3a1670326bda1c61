"""Consuming a work queue, and paging through a parked one."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from messenger.errors import TransportError, TransportUnavailable
from messenger.transport import Delivery
from messenger_transports.amqp.connection import Connection
from messenger_transports.amqp.declarer import Declarer
from messenger_transports.amqp.subscription import Subscription

_BRIEFLY = 0.01
_PATIENCE = 2.0
_RENEWAL_INTERVAL = 60.0


class AmqpReceiver:
    def __init__(self, connection: Connection, declarer: Declarer, queue: str) -> None:
        self._connection = connection
        self._declarer = declarer
        self._queue = queue
        self._subscription: Subscription | None = None
        self._stopped = False
        self._renewable_at = 0.0

    async def subscribe(self) -> Subscription:
        async with self._connection.asking():
            # Delays too: a clash should stop the worker now, and the first retry should be prompt.
            await self._declarer.ensure(self._connection, delays=True)
            self._subscription = Subscription(await self._connection.channel(), self._queue)
        return self._subscription

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        if self._stopped:
            return self._subscription.take(limit) if self._subscription else []
        if (
            self._subscription
            and self._subscription.may_be_deaf()
            and monotonic() > self._renewable_at
        ):
            self._renewable_at = monotonic() + _RENEWAL_INTERVAL
            self._declarer.forget()
            await self.close()
        subscription = self._subscription or await self.subscribe()
        try:
            if subscription.prefetch != prefetch and not (subscription.broken or self._stopped):
                async with self._connection.asking():
                    await subscription.consume(prefetch)
            if prefetch:
                await self._wait(subscription, wait)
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
            async with self._connection.asking():
                await subscription.consume(0)

    async def close(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription and not subscription.broken:
            with suppress(TransportError):
                async with self._connection.asking(_PATIENCE):
                    await subscription.consume(0)
                    await subscription.release_all()
        if subscription:
            await subscription.close()

    async def _wait(self, subscription: Subscription, seconds: float) -> None:
        if subscription.arrived or self._stopped or await subscription.arrival(seconds or _BRIEFLY):
            return
        if seconds or subscription.broken or self._stopped:
            return
        # With no wait, silence may only mean a slow broker, so ask it.
        async with self._connection.asking():
            is_drained = await subscription.is_drained()
        if not is_drained and not (subscription.arrived or self._stopped):
            await subscription.arrival(_PATIENCE)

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
                while len(subscription.arrived) < wanted:
                    if (
                        not await subscription.arrival(_PATIENCE)
                        and await subscription.is_drained()
                    ):
                        break  # Somebody else took the rest.
                await subscription.consume(0)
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
