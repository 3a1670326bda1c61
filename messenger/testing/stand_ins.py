"""What takes the place of a broker and of the store."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from typing import Any

from messenger import clock
from messenger.backends import find_backend, find_store
from messenger.dsn import Dsn
from messenger.errors import TransportError
from messenger.store import Store
from messenger.transport import (
    CanRoute,
    Counts,
    Cursor,
    Packet,
    Receiver,
    Transport,
    TransportConfig,
)

_MEMORY = Dsn.parse("in-memory://")

OnSent = Callable[[str, Packet, Sequence[str]], None]
"""Told of the transport, the new message and the queues that it has reached."""


def memory_store() -> Store:
    config = TransportConfig("store", _MEMORY)
    return find_store(config)(config)


class StandIn:
    """An in-memory transport with the queues, bindings and serializer of a real one."""

    lease = None

    def __init__(self, real: Transport, config: TransportConfig, on_sent: OnSent) -> None:
        config = replace(config, dsn=_MEMORY, options={"queues": list(real.queues)})
        self._memory: Any = find_backend(config)(config)
        self.queues = real.queues
        self.max_delay: float = self._memory.max_delay
        self._name = config.name
        self._real = real
        self._on_sent = on_sent
        self._due: defaultdict[str | None, list[float]] = defaultdict(list)

    def next_due(self, queue: str, after: float) -> float | None:
        """When the first of the delays that end later than `after` ends, in `clock.ticks`."""
        due = self._due[queue]
        while due and due[0] <= after:
            heappop(due)
        return due[0] if due else None

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        return [await self._send(packet, timeout) for packet in packets]

    async def _send(self, packet: Packet, timeout: float) -> TransportError | None:
        try:
            queues = self._queues_for(packet)
        except TransportError as refusal:
            return refusal
        # One that reaches none of our queues still has to get past the serializer.
        for queue in queues or [f"{self._name}.elsewhere"]:
            [error] = await self._memory.send([replace(packet, queue=queue)], timeout)
            if isinstance(error, TransportError):
                return error
            heappush(self._due[queue], clock.ticks() + packet.delay)
        if packet.subject:  # A retry, a dead letter or a replay has none.
            self._on_sent(self._name, packet, queues)
        return None

    def _queues_for(self, packet: Packet) -> Sequence[str]:
        if packet.queue is not None:
            return [packet.queue]
        return (
            self._real.queues_for(packet) if isinstance(self._real, CanRoute) else self.queues[:1]
        )

    async def receiver(self, queue: str) -> Receiver:
        receiver: Receiver = await self._memory.receiver(queue)
        return receiver

    async def count(self, queue: str) -> Counts:
        counts: Counts = await self._memory.count(queue)
        return counts

    async def purge(self, queue: str) -> int:
        self._due.pop(queue, None)
        return int(await self._memory.purge(queue))

    async def browse(self, queue: str) -> Cursor:
        cursor: Cursor = await self._memory.browse(queue)
        return cursor

    async def close(self) -> None:
        """The messages stay for as long as the fake does."""
