"""Consuming a queue's streams as one of its group's consumers."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from secrets import token_hex
from time import monotonic

from messenger.threads import wait_for_event
from messenger.transport import Delivery
from messenger_transports import topics
from messenger_transports.patience import FetchTimeout
from messenger_transports.redis import scripts
from messenger_transports.redis.client import Client
from messenger_transports.redis.entries import read_entry, routing_key_of
from messenger_transports.redis.options import Stream
from messenger_transports.redis.server import MissingGroup

# Nothing announces a new delayed message or a lapsed lease, so look this often.
_LOOK_INTERVAL = 0.1
_BLOCK_MS = 50


class RedisReceiver:
    def __init__(
        self,
        client: Client,
        streams: list[Stream],
        group: str,
        lease_ms: int,
        foreign_lease_ms: int,
        create_groups: Callable[[], Awaitable[None]],
    ) -> None:
        self._client = client
        self._streams = streams
        self._group = group
        self._consumer = f"{socket.gethostname()}-{os.getpid()}-{token_hex(4)}@{lease_ms}"
        self._lease_ms = lease_ms
        self._foreign_lease_ms = foreign_lease_ms
        self._create_groups = create_groups
        self._stopped = asyncio.Event()
        self._tidy_at = 0.0
        self._timeout = FetchTimeout()

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        deadline = monotonic() + wait
        behind: dict[str, bytes] = {}
        while prefetch and not self._stopped.is_set():
            try:
                deliveries, behind, next_due = await self._fetch(limit, behind)
            except MissingGroup:
                await self._create_groups()
                behind = {}
                continue
            if deliveries and self._stopped.is_set():  # The server took them while we waited.
                await self.release(deliveries)
                break
            if not deliveries and not all(behind.values()):  # It found only others' messages.
                if wait and monotonic() > deadline:
                    break
                behind = {}
                continue
            if deliveries or (remaining := deadline - monotonic()) <= 0:
                return deliveries
            # An idle server times a blocked read only ten times a second.
            if next_due < _LOOK_INTERVAL:
                await wait_for_event(self._stopped, min(next_due, remaining))
                behind = {}
        return []

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("ack", deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("release", deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("extend", deliveries)

    async def stop(self) -> None:
        self._stopped.set()

    async def close(self) -> None:
        """What is still held comes back when its lease ends, and another worker forgets us."""

    async def _fetch(
        self, limit: int, behind: dict[str, bytes]
    ) -> tuple[list[Delivery], dict[str, bytes], float]:
        """First wait a little for an entry `behind` those positions, if any are given."""
        if tidy := monotonic() > self._tidy_at:
            self._tidy_at = monotonic() + self._lease_ms / 2000
        deliveries: list[Delivery] = []
        positions, next_due = {}, _LOOK_INTERVAL
        for stream in self._streams:
            if (room := limit - len(deliveries)) <= 0:
                break
            run = partial(self._client.run)
            if behind and stream is self._streams[0]:
                wait = (
                    "XREAD",
                    "COUNT",
                    1,
                    "BLOCK",
                    _BLOCK_MS,
                    "STREAMS",
                    *behind,
                    *behind.values(),
                )
                run = partial(self._client.run_after, wait)
            arguments = (self._group, self._consumer, self._lease_ms, room, int(tidy))
            about_stream = (stream.kind, self._foreign_lease_ms)
            with self._timeout.attempt() as timeout:
                entries, position, due_ms, keys = await run(
                    scripts.FETCH, stream, *arguments, *about_stream, timeout=timeout
                )
            taken = [read_entry(stream, entry) for entry in entries]
            deliveries += await self._bound(taken, keys) if keys else taken
            positions[stream.key] = position
            next_due = next_due if due_ms < 0 else min(next_due, due_ms / 1000)
        return deliveries, positions, next_due

    async def _bound(self, deliveries: list[Delivery], keys: list[bytes]) -> list[Delivery]:
        """A group reads all of a stream, so it acknowledges what its binding keys do not match."""
        binding_keys = [key.decode(errors="replace") for key in keys]
        unwanted = {
            delivery
            for delivery in deliveries
            if (key := routing_key_of(delivery)) is not None
            and not topics.matches(binding_keys, key)
        }
        await self.ack(list(unwanted))
        return [delivery for delivery in deliveries if delivery not in unwanted]

    async def _settle(self, action: str, deliveries: Sequence[Delivery]) -> None:
        for stream in self._streams:
            if held := {d.receipt[1]: d for d in deliveries if d.receipt[0] is stream}:
                times = [int(time) for time in {id.partition(b"-")[0] for id in held}]
                arguments = (self._group, self._consumer, action, int(stream.is_shared))
                entries = (min(times), max(times), b" ".join(held))
                for lost in await self._client.run(scripts.SETTLE, stream, *arguments, *entries):
                    held[lost].lost = True
