"""The Redis transport: its parts, put behind the port."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from math import ceil
from secrets import token_hex
from time import monotonic
from typing import Any

from messenger.errors import MessageRejected, OutcomeUnknown, TransportError, TransportUnavailable
from messenger.transport import Counts, Packet, TransportConfig
from messenger.units import LONGEST
from messenger_transports.redis import scripts
from messenger_transports.redis.client import Client
from messenger_transports.redis.options import Layout, RedisOptions, Stream
from messenger_transports.redis.receiver import RedisCursor, RedisReceiver
from messenger_transports.redis.server import NoReply, Server


class RedisTransport:
    max_delay = LONGEST

    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(RedisOptions)
        self._layout = Layout(config, options)
        self._client = Client(Server(config, options))
        self._auto_setup = options.auto_setup
        self._has_groups = False
        self._sending = asyncio.Lock()
        self._sender, self._sent = token_hex(10), count()
        self.queues = self._layout.queues
        self.lease = options.redeliver_timeout or options.lease
        self._lease_ms = ceil(self.lease * 1000)

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        deadline = monotonic() + timeout
        by_stream: dict[Stream, list[Packet]] = {}
        destinations = [self._layout.destination(packet.queue) for packet in packets]
        for stream, packet in zip(destinations, packets, strict=True):
            by_stream.setdefault(stream, []).append(packet)
        try:
            async with asyncio.timeout(timeout):
                await self._sending.acquire()  # Batches on two connections could swap places.
        except TimeoutError:
            raise TransportUnavailable(f"{self._client.name} did not answer in time.") from None
        try:
            errors = {s: await self._send(s, batch, deadline) for s, batch in by_stream.items()}
        finally:
            self._sending.release()
        return [
            OutcomeUnknown(str(errors[stream]), packet.id)
            if isinstance(errors[stream], NoReply)
            else errors[stream]
            for stream, packet in zip(destinations, packets, strict=True)
        ]

    async def receiver(self, queue: str) -> RedisReceiver:
        await (create_groups := partial(self._ensure_groups, also=queue))()
        streams = self._layout.sources(queue)
        return RedisReceiver(self._client, streams, queue, self._lease_ms, create_groups)

    async def setup(self) -> None:
        await self._ensure_groups(create=True)

    async def risks(self) -> list[str]:
        stream, server = self._layout.destination(None), self._client.name
        info = await self._client.info(stream)
        if not info:
            return [f"{server} forbids INFO, so its eviction and persistence are unchecked."]
        found = []
        if info["maxmemory_policy"].startswith("allkeys") and info["maxmemory"] != "0":
            found.append(
                f"{server} has maxmemory-policy {info['maxmemory_policy']}, which can evict a "
                "whole queue. Set it to noeviction."
            )
        syncs = "always"
        with suppress(TransportError):  # Hosted servers often forbid CONFIG.
            async with self._client.use(stream) as redis:
                syncs = (await redis.config_get("appendfsync")).get("appendfsync", syncs)
        if info["aof_enabled"] != "1" or syncs != "always":
            found.append(
                f"{server} confirms a message before it is on disk, so its crash can lose some. "
                "Set appendonly yes and appendfsync always."
            )
        return found

    async def count(self, queue: str) -> Counts:
        each = [await self._about(scripts.COUNT, s, queue) for s in self._layout.sources(queue)]
        ready, delayed, in_flight = zip(*each, strict=True)
        return Counts(None if -1 in ready else sum(ready), sum(delayed), sum(in_flight))

    async def purge(self, queue: str) -> int:
        total = 0
        for stream in self._layout.sources(queue):
            while purged := await self._about(scripts.PURGE, stream, queue):
                total += purged
        return total

    async def browse(self, queue: str) -> RedisCursor:
        stream = self._layout.own(queue)
        return RedisCursor(self._client, stream, await self._client.run(scripts.LAST_ID, stream))

    async def close(self) -> None:
        await self._client.close()

    async def _about(self, script: str, stream: Stream, queue: str) -> Any:
        return await self._client.run(script, stream, queue, self._lease_ms, int(stream.is_shared))

    async def _send(
        self, stream: Stream, packets: list[Packet], deadline: float
    ) -> TransportError | None:
        try:
            if stream.is_shared and not self._has_groups:
                await self._ensure_groups(timeout=deadline - monotonic())
            arguments = self._arguments(stream, packets)
            if await self._client.run(
                scripts.SEND, stream, *arguments, timeout=deadline - monotonic()
            ):
                return None
        except TransportError as error:
            return error
        self._has_groups = False
        return MessageRejected(
            f"No group reads the stream {stream.key!r}. Start a subscriber first."
        )

    def _arguments(self, stream: Stream, packets: Iterable[Packet]) -> list[Any]:
        arguments: list[Any] = [int(stream.is_shared)]
        for packet in packets:
            head = packet.id
            if packet.delay:  # The token keeps equal messages apart, and equal times in order.
                head = f"{self._sender}{next(self._sent):012x}{json.dumps(packet.id)}"
            arguments += (ceil(packet.delay * 1000), head, json.dumps(packet.headers), packet.body)
        return arguments

    async def _ensure_groups(
        self, create: bool = False, timeout: float = 10, also: str | None = None
    ) -> None:
        for queue in dict.fromkeys(filter(None, (*self.queues, also))):
            # The suspects' stream is ours alone, and most queues never need one.
            may_create = int(create or self._auto_setup or queue not in self.queues)
            for stream in self._layout.sources(queue):
                if not await self._client.run(
                    scripts.CREATE_GROUP, stream, queue, may_create, timeout=timeout
                ):
                    raise TransportError(
                        f"{self._client.name} has no group {queue!r} on {stream.key!r}, and "
                        "`auto_setup` is off. Run `messenger setup` to create it."
                    )
        self._has_groups = True
