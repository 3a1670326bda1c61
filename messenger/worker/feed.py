"""One queue's side of a worker: fetching as much as its handlers need, and no more.

It runs on the I/O loop, so that none of this waits for a handler. The handlers' loop takes from
`ready`, reads the flags, and calls `ack` and `release`.
"""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from messenger.errors import TransportError
from messenger.link import Link
from messenger.loops import io_loop
from messenger.threads import wait_for_event
from messenger.transport import Delivery, Receiver
from messenger.worker.prefetch import Prefetch
from messenger.worker.returns import costly_counts
from messenger.worker.settler import Settler, backing_off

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
        has_suspects: bool = False,
        watch_for_empty: bool,
    ) -> None:
        self.link = link
        self.queue = queue
        self.ready: deque[Delivery] = deque()
        self.is_connected = False
        self.is_paused: bool | None = False
        """Set it to None before `open`, and nothing is fetched until `pause` has been called."""
        self.is_dry = False
        """The queue had nothing at the last look, or cannot be reached."""
        self.found_empty_at = 0.0
        self.crash: BaseException | None = None
        self._wake = wake
        self._prefetch = Prefetch(slots)
        self._in_order = slots == 1
        self._has_suspects = has_suspects
        self._limit = limit
        self._outranks_others = outranks_others
        self._watch_for_empty = watch_for_empty
        self._has_room = asyncio.Event()
        self._stopping = asyncio.Event()
        self._stop: asyncio.Task[None] | None = None
        self._may_fetch = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._settler = Settler(link, queue, self._stopping, self._on_settled)
        self._settled = self._settler.mailbox
        self.held = self._settler.held
        self.handed_back = self._settler.handed_back

    @property
    def settled_at(self) -> float:
        return self._settler.settled_at

    @property
    def is_idle(self) -> bool:
        """It holds nothing, and has since found its queue empty or out of reach."""
        is_empty = self.found_empty_at > self.settled_at or not self.is_connected
        return is_empty and not self.held

    @property
    def is_in_touch(self) -> bool:
        """With no room it fetches nothing, and only what it holds can show that the broker left."""
        has_lost_all = bool(held := list(self.held)) and all(each.lost for each in held)
        return self.is_connected and not (has_lost_all or (held and self._settler.is_ignored))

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
        settling = (self._settler.settle(self._receiver), self._settler.keep_leases(self._receiver))
        self._tasks = [asyncio.create_task(work) for work in (self._fetch(), *settling)]
        for task in self._tasks:
            task.add_done_callback(self._report_crash)

    async def stop(self) -> None:
        """Fetch no more, and hand back what has not been started."""
        self._stopping.set()
        self._may_fetch.set()
        if self._tasks:
            self._stop = self._stop or asyncio.create_task(self._stop_once())
            await asyncio.shield(self._stop)

    async def flush(self) -> None:
        await self._settler.flush()

    async def give_up(self, deliveries: list[Delivery]) -> None:
        """Hand back what was started and cannot be finished, through no fault of its own."""
        await self._hand_back(deliveries, eagerly=True)
        await self.flush()

    async def _stop_once(self) -> None:
        self._has_room.set()
        with suppress(TransportError, TimeoutError):
            async with asyncio.timeout(_STOP_PATIENCE):
                await self._receiver.stop()
                await self._tasks[0]
                self.ready.extend(await self._what_has_arrived())
        self._tasks[0].cancel()
        await self._hand_back(self._pop_all_but(0))

    async def close(self) -> None:
        if not self._tasks:
            return
        await self._hand_back(self._pop_all_but(0))
        self._settler.close()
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
        if self._in_order or len(self.ready) <= 2 * self._prefetch.window:
            return
        await self._hand_back(await self._take_all_but(self._prefetch.window))

    async def _sit_out_pause(self) -> None:
        unstarted = await self._take_all_but(0)
        self.is_dry = True
        await self._hand_back(unstarted, eagerly=True)
        while self.is_paused and not self._stopping.is_set():
            self.found_empty_at = monotonic()
            self._wake()
            self._has_room.clear()
            await wait_for_event(self._has_room, _IDLE_WAIT)

    async def _take_all_but(self, count: int) -> list[Delivery]:
        surplus = self._pop_all_but(count)
        with suppress(TransportError):
            surplus += await self._what_has_arrived()
        return surplus

    def _pop_all_but(self, count: int) -> list[Delivery]:
        surplus = []
        with suppress(IndexError):  # The handlers' loop is taking from the other end.
            while len(self.ready) > count:
                surplus.append(self.ready.pop())
        return surplus[::-1]

    async def _hand_back(self, deliveries: list[Delivery], *, eagerly: bool = False) -> None:
        # A broker that has no leases cannot tell a release from a crash.
        spare_all = eagerly and self.link.transport.lease is None
        costly = costly_counts(self._has_suspects, self._in_order, spare_all)
        await self._settler.hand_back(deliveries, costly)

    async def _what_has_arrived(self) -> list[Delivery]:
        arrived = await self._receiver.receive(sys.maxsize, prefetch=0, wait=0)
        self.held.update(arrived)
        return arrived

    async def _receive(self, window: int, wait: float) -> list[Delivery]:
        room = max(1, window - len(self.held))
        return await self._receiver.receive(room, prefetch=window, wait=wait)

    async def _reconnect(self, error: TransportError) -> list[Delivery]:
        logger.warning("Lost %s, and will keep trying. %s", self.queue, error)
        self.is_dry, self.is_connected = True, False
        self._wake()

        async def receive() -> list[Delivery]:
            return [] if self._stopping.is_set() else await self._receive(self._prefetch.window, 0)

        deliveries: list[Delivery] = await backing_off(self._stopping)(receive)
        if not self._stopping.is_set():
            self.is_connected = True
            logger.warning("Consuming %s again.", self.queue)
        return deliveries

    def _on_settled(self, acks: int) -> None:
        self._prefetch.finished(acks)
        # With a deep window no handler waits on an ack, and fewer acks mean fewer wake-ups.
        self._settled.linger = _ACK_LINGER if self._prefetch.is_deep else 0
        self._has_room.set()

    def _report_crash(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.crash = error
            self._wake()
