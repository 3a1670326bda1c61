"""What a worker holds from one queue: keeping its leases, and settling it. On the I/O loop."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_random_exponential

from messenger.errors import TransportError
from messenger.link import Link
from messenger.loops import io_loop
from messenger.threads import Mailbox, wait_for_event
from messenger.transport import Delivery, Receiver
from messenger.worker.returns import Identity, identity, uncharged_copy

logger = logging.getLogger("messenger.worker")

_PATIENCE = 2.0


class Settler:
    def __init__(
        self, link: Link, queue: str, stopping: asyncio.Event, on_settled: Callable[[int], None]
    ) -> None:
        """`on_settled` gets the number of acks in each batch."""
        self.held: set[Delivery] = set()
        self.handed_back: deque[Identity] = deque(maxlen=2048)
        self.settled_at = 0.0
        self.is_ignored = False
        """The broker did not answer the last call."""
        self.mailbox: Mailbox[tuple[Delivery, bool]] = Mailbox(io_loop(), self._queue_up)
        """Each delivery comes with True to acknowledge it, or False to release it."""
        self._link = link
        self._queue = queue
        self._stopping = stopping
        self._on_settled = on_settled
        self._to_settle: list[tuple[Delivery, bool]] = []
        self._has_work = asyncio.Event()
        self._flushed = asyncio.Event()
        self._closing = False

    async def hand_back(self, deliveries: list[Delivery], costly: range) -> None:
        """Some brokers count a release as a crash, so replace those whose count is `costly`."""
        sends = {
            each: self._link.submit(copy)
            for each in deliveries
            if (copy := uncharged_copy(each, self._queue, costly))
        }
        try:
            if sends:
                await asyncio.wait(sends.values(), timeout=_PATIENCE)
        finally:
            replaced = {each for each, sent in sends.items() if sent.done() and not sent.result()}
            self.handed_back.extend(identity(each) for each in deliveries if each not in replaced)
            self._queue_up([(each, each in replaced) for each in deliveries])

    async def flush(self) -> None:
        """Wait a little for the acks so far to have gone to the broker."""
        self.mailbox.drain()
        self._flushed.clear()
        self._has_work.set()
        await wait_for_event(self._flushed, _PATIENCE)

    def close(self) -> None:
        """`settle` returns once it has nothing left."""
        self.mailbox.drain()
        self._closing = True
        self._has_work.set()

    async def settle(self, receiver: Receiver) -> None:
        while self._to_settle or not self._closing:
            if not self._to_settle:
                self._flushed.set()
                self._has_work.clear()
                await self._has_work.wait()
                continue
            batch, self._to_settle = self._to_settle, []
            if acks := [delivery for delivery, is_ack in batch if is_ack]:
                await self._insist(receiver.ack, acks)
            if len(acks) < len(batch):
                await self._insist(receiver.release, [d for d, is_ack in batch if not is_ack])
            self.settled_at, self.is_ignored = monotonic(), False
            self.held.difference_update(delivery for delivery, _ in batch)
            self._on_settled(len(acks))

    async def keep_leases(self, receiver: Receiver) -> None:
        lease = self._link.transport.lease
        while lease is not None:
            await asyncio.sleep(lease / 3)
            try:
                if self.held:
                    await receiver.extend(list(self.held))
                self.is_ignored = False
            except TransportError as error:
                self.is_ignored = True
                logger.warning("Cannot renew the leases on %s. %s", self._queue, error)

    def _queue_up(self, settled: list[tuple[Delivery, bool]]) -> None:
        self._to_settle += settled
        self._has_work.set()

    async def _insist(
        self, settle: Callable[[Sequence[Delivery]], Awaitable[None]], deliveries: list[Delivery]
    ) -> None:
        try:
            return await settle(deliveries)
        except TransportError as error:
            self.is_ignored = True
            logger.warning("Cannot settle messages of %s yet. %s", self._queue, error)
        try:
            await backing_off(self._stopping, give_up=True)(settle, deliveries)
        except TransportError:
            logger.warning(
                "%d messages of %s will be delivered again.", len(deliveries), self._queue
            )


def backing_off(stopping: asyncio.Event, *, give_up: bool = False) -> AsyncRetrying:
    """Tries again after any transport error. A stopping worker cuts the wait short."""

    def should_stop(_: RetryCallState) -> bool:
        return give_up and stopping.is_set()

    return AsyncRetrying(
        retry=retry_if_exception_type(TransportError),
        wait=wait_random_exponential(multiplier=0.2, max=3, min=0.1),
        stop=should_stop,
        sleep=lambda seconds: wait_for_event(stopping, seconds),
        reraise=True,
    )
