"""One queue's side of a worker: fetching, acknowledging and keeping leases.

It runs on the I/O loop, so that none of this waits for a handler. The handlers' loop takes from
`ready`, reads the flags, and calls `ack` and `release`.
"""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_random_exponential

from messenger.errors import TransportError
from messenger.link import Link
from messenger.loops import io_loop
from messenger.threads import Mailbox, wait_for_event
from messenger.transport import Delivery, Packet, Receiver
from messenger.worker.prefetch import Prefetch
from messenger.worker.returns import Identity, identity

logger = logging.getLogger("messenger.worker")

_IDLE_WAIT = 1.0
_ACK_LINGER = 0.005
_EMPTY_CHECK_INTERVAL = 0.05
_STOP_PATIENCE = 2.0
_CLOSE_PATIENCE = 5.0


class Feed:
    _receiver: Receiver

    def __init__(
        self,
        link: Link,
        queue: str,
        wake: Callable[[], None],
        *,
        slots: int,
        limit: int | None,
        outranks_others: bool = False,
        watch_for_empty: bool,
    ) -> None:
        self.link = link
        self.queue = queue
        self.ready: deque[Delivery] = deque()
        self.handed_back: deque[Identity] = deque(maxlen=2048)
        self.is_connected = False
        self.is_paused: bool | None = False
        """Set it to None before `open`, and nothing is fetched until `pause` has been called."""
        self.is_dry = False
        """The queue had nothing at the last look, or cannot be reached."""
        self.found_empty_at = 0.0
        self.settled_at = 0.0
        self.held: set[Delivery] = set()
        self.crash: BaseException | None = None
        self._wake = wake
        self._prefetch = Prefetch(slots)
        self._slots = slots
        self._limit = limit
        self._outranks_others = outranks_others
        self._watch_for_empty = watch_for_empty
        self._settled: Mailbox[tuple[Delivery, bool]] = Mailbox(io_loop(), self._queue_up)
        self._to_settle: list[tuple[Delivery, bool]] = []
        self._has_work = asyncio.Event()
        self._has_room = asyncio.Event()
        self._stopping = asyncio.Event()
        self._closing = False
        self._flushed = asyncio.Event()
        self._stop: asyncio.Task[None] | None = None
        self._may_fetch = asyncio.Event()
        self._is_ignored = False
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_idle(self) -> bool:
        """It holds nothing, and has since found its queue empty or out of reach."""
        is_empty = self.found_empty_at > self.settled_at or not self.is_connected
        return is_empty and not self.held

    @property
    def is_in_touch(self) -> bool:
        """With no room it fetches nothing, and only what it holds can show that the broker left."""
        has_lost_all = bool(held := list(self.held)) and all(each.lost for each in held)
        return self.is_connected and not (has_lost_all or (held and self._is_ignored))

    def hold_at_least(self, count: int) -> None:
        if count > self._prefetch.window:
            self._prefetch.hold_at_least(count)
            io_loop().call_soon_threadsafe(self._has_room.set)

    def pause(self, is_paused: bool) -> None:
        """From any thread. A paused feed holds only the messages that are running."""
        self.is_paused = is_paused
        io_loop().call_soon_threadsafe(self._may_fetch.set)
        io_loop().call_soon_threadsafe(self._has_room.set)
        self._wake()

    async def is_open_for_work(self) -> bool:
        if self.is_paused is None:
            await self._may_fetch.wait()
        return self.is_paused is False

    def ack(self, delivery: Delivery) -> None:
        self._settled.post((delivery, True))

    def release(self, delivery: Delivery) -> None:
        self._settled.post((delivery, False))

    async def open(self) -> None:
        self._receiver = await self.link.transport.receiver(self.queue)
        self.is_connected = True
        self._tasks = [
            asyncio.create_task(self._report_crash(work))
            for work in (self._fetch, self._settle, self._keep_leases)
        ]

    async def stop(self) -> None:
        """Fetch no more, and hand back what has not been started."""
        self._stopping.set()
        self._may_fetch.set()
        if self._tasks:
            self._stop = self._stop or asyncio.create_task(self._stop_once())
            await asyncio.shield(self._stop)

    async def flush(self) -> None:
        """Wait a little for the acks so far to have gone to the broker."""
        self._settled.drain()
        self._flushed.clear()
        self._has_work.set()
        await wait_for_event(self._flushed, _STOP_PATIENCE)

    async def _stop_once(self) -> None:
        self._has_room.set()
        with suppress(TransportError, TimeoutError):
            async with asyncio.timeout(_STOP_PATIENCE):
                await self._receiver.stop()
                await self._tasks[0]
                await self._take_what_has_arrived()
        self._tasks[0].cancel()
        self._hand_back(self._pop_all_but(0))

    async def close(self) -> None:
        if not self._tasks:
            return
        self._hand_back(self._pop_all_but(0))
        self._settled.drain()
        self._closing = True
        self._has_work.set()
        await asyncio.wait([self._tasks[1]], timeout=_CLOSE_PATIENCE)
        for task in self._tasks:
            task.cancel()
        with suppress(TransportError, TimeoutError):
            async with asyncio.timeout(_CLOSE_PATIENCE):
                await self._receiver.close()

    async def _fetch(self) -> None:
        while not self._stopping.is_set():
            if not await self.is_open_for_work():
                await self._sit_out_pause()
                continue
            window = min(self._prefetch.window, self._limit or self._prefetch.window)
            if len(self.held) >= window:
                self._has_room.clear()
                await wait_for_event(self._has_room, _IDLE_WAIT)
                self._prefetch.finished(0)
                await self._hand_back_surplus()
                continue
            # Being sure that a queue is empty can cost a round trip, so ask only if it matters.
            must_know = self._watch_for_empty or (self._outranks_others and not self.is_dry)
            started = monotonic()
            try:
                deliveries = await self._receive(window, 0 if must_know else _IDLE_WAIT)
            except TransportError as error:
                deliveries = await self._reconnect(error)
                started = 0
            self.held.update(deliveries)
            self.ready.extend(deliveries)
            self.is_dry = not deliveries
            if deliveries:
                self._prefetch.received(len(deliveries), sum(len(d.body) for d in deliveries))
            else:
                self._prefetch.finished(0)
                self.found_empty_at = started
            self._wake()
            if self._watch_for_empty and not deliveries:
                await wait_for_event(self._stopping, _EMPTY_CHECK_INTERVAL)

    async def _hand_back_surplus(self) -> None:
        """The handlers have slowed down, so let other workers have what was fetched for fast ones.

        Not with one slot, which promises order: a broker may shuffle what is handed back.
        """
        if self._slots == 1 or len(self.ready) <= 2 * self._prefetch.window:
            return
        self._hand_back(await self._take_all_but(self._prefetch.window))

    async def _sit_out_pause(self) -> None:
        unstarted = await self._take_all_but(0)
        self.is_dry = True
        if self._slots > 1 and self.link.transport.lease is None:
            unstarted = await self._send_again(unstarted)
        self._hand_back(unstarted)
        while self.is_paused and not self._stopping.is_set():
            self.found_empty_at = monotonic()
            self._wake()
            self._has_room.clear()
            await wait_for_event(self._has_room, _IDLE_WAIT)

    async def _send_again(self, deliveries: list[Delivery]) -> list[Delivery]:
        """A broker that has no leases counts a release as a crash. Gives those not replaced."""
        copies = {
            each: Packet(each.id, each.body, each.headers, self.queue)
            for each in deliveries
            if each.id and not (each.lost or each.problem)
        }
        errors = await asyncio.gather(*map(self.link.submit, copies.values()))
        replaced = {each for each, error in zip(copies, errors, strict=True) if not error}
        self._queue_up([(each, True) for each in replaced])
        return [each for each in deliveries if each not in replaced]

    async def _take_all_but(self, count: int) -> list[Delivery]:
        surplus = self._pop_all_but(count)
        with suppress(TransportError):
            arrived = await self._receiver.receive(sys.maxsize, prefetch=0, wait=0)
            self.held.update(arrived)
            surplus += arrived
        return surplus

    def _pop_all_but(self, count: int) -> list[Delivery]:
        surplus = []
        with suppress(IndexError):  # The handlers' loop is taking from the other end.
            while len(self.ready) > count:
                surplus.append(self.ready.pop())
        return surplus[::-1]

    def _hand_back(self, deliveries: list[Delivery]) -> None:
        self.handed_back.extend(map(identity, deliveries))
        self._queue_up([(delivery, False) for delivery in deliveries])

    async def _take_what_has_arrived(self) -> None:
        arrived = await self._receiver.receive(sys.maxsize, prefetch=0, wait=0)
        self.held.update(arrived)
        self.ready.extend(arrived)

    async def _receive(self, window: int, wait: float) -> list[Delivery]:
        room = max(1, window - len(self.held))
        return await self._receiver.receive(room, prefetch=window, wait=wait)

    async def _reconnect(self, error: TransportError) -> list[Delivery]:
        logger.warning("Lost %s, and will keep trying. %s", self.queue, error)
        self.is_dry, self.is_connected = True, False
        self._wake()

        async def receive() -> list[Delivery]:
            return [] if self._stopping.is_set() else await self._receive(self._prefetch.window, 0)

        deliveries: list[Delivery] = await _backing_off(self._stopping)(receive)
        if not self._stopping.is_set():
            self.is_connected = True
            logger.warning("Consuming %s again.", self.queue)
        return deliveries

    def _queue_up(self, settled: list[tuple[Delivery, bool]]) -> None:
        self._to_settle += settled
        self._has_work.set()

    async def _settle(self) -> None:
        while self._to_settle or not self._closing:
            if not self._to_settle:
                self._flushed.set()
                self._has_work.clear()
                await self._has_work.wait()
                continue
            batch, self._to_settle = self._to_settle, []
            if acks := [delivery for delivery, is_ack in batch if is_ack]:
                await self._insist(self._receiver.ack, acks)
            if len(acks) < len(batch):
                await self._insist(self._receiver.release, [d for d, is_ack in batch if not is_ack])
            self.settled_at, self._is_ignored = monotonic(), False
            self.held.difference_update(delivery for delivery, _ in batch)
            self._prefetch.finished(len(acks))
            # With a deep window no handler waits on an ack, and fewer acks mean fewer wake-ups.
            self._settled.linger = _ACK_LINGER if self._prefetch.is_deep else 0
            self._has_room.set()

    async def _insist(
        self, settle: Callable[[Sequence[Delivery]], Awaitable[None]], deliveries: list[Delivery]
    ) -> None:
        try:
            return await settle(deliveries)
        except TransportError as error:
            self._is_ignored = True
            logger.warning("Cannot settle messages of %s yet. %s", self.queue, error)
        try:
            await _backing_off(self._stopping, give_up=True)(settle, deliveries)
        except TransportError:
            logger.warning(
                "%d messages of %s will be delivered again.", len(deliveries), self.queue
            )

    async def _keep_leases(self) -> None:
        lease = self.link.transport.lease
        while lease is not None:
            await asyncio.sleep(lease / 3)
            try:
                if self.held:
                    await self._receiver.extend(list(self.held))
                self._is_ignored = False
            except TransportError as error:
                self._is_ignored = True
                logger.warning("Cannot renew the leases on %s. %s", self.queue, error)

    async def _report_crash(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self.crash = error
            self._wake()


def _backing_off(stopping: asyncio.Event, *, give_up: bool = False) -> AsyncRetrying:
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
