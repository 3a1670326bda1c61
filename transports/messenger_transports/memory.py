"""`in-memory://`: queues inside one bus, for tests. They hold bytes and keep time."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count, islice

from pydantic import ConfigDict

from messenger import clock
from messenger.errors import TransportError
from messenger.schema import StrictModel
from messenger.threads import wait_for_event
from messenger.transport import Counts, Delivery, Packet, Queues, TransportConfig, TransportOptions
from messenger.units import LONGEST

_Entry = tuple[float, int, Packet]
"""When it is due, its place in line, and the message."""


class _AnyKeys(StrictModel):
    model_config = ConfigDict(extra="ignore")


class _Options(TransportOptions):
    # It stands in for any broker in a test, whose options are then still in the file.
    model_config = ConfigDict(extra="ignore")
    queues: Queues[_AnyKeys] | None = None  # type: ignore[assignment]


@dataclass
class _Queue:
    waiting: list[_Entry] = field(default_factory=list)
    in_flight: int = 0
    listeners: set[asyncio.Event] = field(default_factory=set)

    def put(self, entry: _Entry) -> None:
        heappush(self.waiting, entry)
        for listener in self.listeners:
            listener.set()


def _delivery(entry: _Entry) -> Delivery:
    packet = entry[2]
    return Delivery(packet.id, packet.body, dict(packet.headers), receipt=entry)


class MemoryTransport:
    lease = None
    max_delay = LONGEST

    def __init__(self, config: TransportConfig) -> None:
        self.queues = config.queue_names(config.parse(_Options))
        self._default_queue = self.queues[0] if self.queues else config.name
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        self._places = count()

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        now = clock.ticks()
        for packet in packets:
            queue = self._queues[packet.queue or self._default_queue]
            queue.put((now + packet.delay, next(self._places), packet))
        return [None] * len(packets)

    async def receiver(self, queue: str) -> MemoryReceiver:
        return MemoryReceiver(self._queues[queue])

    async def count(self, queue: str) -> Counts:
        found, now = self._queues[queue], clock.ticks()
        ready = sum(due <= now for due, _, _ in found.waiting)
        oldest = now - found.waiting[0][0] if ready else None
        return Counts(ready, len(found.waiting) - ready, found.in_flight, oldest)

    async def purge(self, queue: str) -> int:
        purged = len(self._queues[queue].waiting)
        self._queues[queue].waiting.clear()
        return purged

    async def browse(self, queue: str) -> MemoryCursor:
        return MemoryCursor(self._queues[queue])

    async def close(self) -> None:
        """The messages stay for as long as the bus does."""


class MemoryReceiver:
    def __init__(self, queue: _Queue) -> None:
        self._queue = queue
        self._held: set[Delivery] = set()
        self._changed = asyncio.Event()
        self._stopped = False
        queue.listeners.add(self._changed)

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        await asyncio.sleep(0)  # Or a busy queue would never let the loop turn.
        waiting, deadline = self._queue.waiting, clock.ticks() + wait
        taken: list[Delivery] = []
        while prefetch and not self._stopped:
            now = clock.ticks()
            while waiting and waiting[0][0] <= now and len(taken) < limit:
                taken.append(_delivery(heappop(waiting)))
            if taken or now >= deadline:
                break
            self._changed.clear()
            await wait_for_event(
                self._changed, min(deadline, waiting[0][0] if waiting else deadline) - now
            )
        self._held.update(taken)
        self._queue.in_flight += len(taken)
        return taken

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._let_go(deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in self._let_go(deliveries):
            self._queue.put(delivery.receipt)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """They are held until the receiver closes."""

    async def stop(self) -> None:
        self._stopped = True
        self._changed.set()

    async def close(self) -> None:
        self._queue.listeners.discard(self._changed)
        await self.release(list(self._held))

    def _let_go(self, deliveries: Sequence[Delivery]) -> set[Delivery]:
        held = self._held.intersection(deliveries)
        self._held -= held
        self._queue.in_flight -= len(held)
        return held


class MemoryCursor:
    def __init__(self, queue: _Queue) -> None:
        self._queue = queue
        now = clock.ticks()
        self._unread = iter(sorted(entry for entry in queue.waiting if entry[0] <= now))

    async def read(self, limit: int) -> list[Delivery]:
        return [_delivery(entry) for entry in islice(self._unread, limit)]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        if places := {delivery.receipt[1] for delivery in deliveries}:
            self._queue.waiting[:] = [e for e in self._queue.waiting if e[1] not in places]
            heapify(self._queue.waiting)

    async def close(self) -> None:
        """It holds nothing."""
