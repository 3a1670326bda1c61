"""The Redis transport: its parts, put behind the port."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from math import ceil
from secrets import token_hex
from struct import Struct
from time import monotonic

from messenger.errors import MessageRejected, OutcomeUnknown, TransportError, TransportUnavailable
from messenger.transport import Packet, TransportConfig
from messenger.units import LONGEST
from messenger_transports import stored_headers
from messenger_transports.patience import REPLY_TIMEOUT, send_timeout
from messenger_transports.redis import scripts
from messenger_transports.redis.blocking import BlockingClient
from messenger_transports.redis.client import Client
from messenger_transports.redis.inspection import Inspection
from messenger_transports.redis.options import Layout, RedisOptions, Stream
from messenger_transports.redis.receiver import RedisReceiver
from messenger_transports.redis.server import NoReply, Server

_FRAME = Struct(">dIII")
_MOST_BLOCKING_BYTES = 2 * 1024 * 1024


class RedisTransport(Inspection):
    max_delay = LONGEST

    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(RedisOptions)
        self._layout = Layout(config, options)
        self._server = Server(config, options)
        self._client = Client(self._server)
        self._blocking = BlockingClient(self._server)
        self._auto_setup = options.auto_setup
        self._has_groups = False
        self._sending = asyncio.Lock()
        self._sender, self._sent = token_hex(10), count()
        self.queues = self._layout.queues
        self.lease = options.redeliver_timeout or options.lease
        self._lease_ms = ceil(self.lease * 1000)

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        deadline = monotonic() + timeout
        by_queue: dict[str | None, list[int]] = {}
        for index, packet in enumerate(packets):
            by_queue.setdefault(packet.queue, []).append(index)
        by_stream: dict[Stream, list[int]] = {}
        for queue, indexes in by_queue.items():
            by_stream.setdefault(self._layout.destination(queue), []).extend(indexes)
        try:
            async with asyncio.timeout(timeout):
                await self._sending.acquire()  # Batches on two connections could swap places.
        except TimeoutError:
            raise TransportUnavailable(f"{self._client.name} did not answer in time.") from None
        results: list[TransportError | None] = [None] * len(packets)
        try:
            for stream, indexes in by_stream.items():
                indexes.sort()
                if error := await self._send(stream, [packets[i] for i in indexes], deadline):
                    for index in indexes:
                        results[index] = _for_sender(error, packets[index])
        finally:
            self._sending.release()
        return results

    def try_send(self, packet: Packet, timeout: float) -> bool:
        stream = self._layout.destination(packet.queue)
        needs_groups = stream.is_shared and not self._has_groups
        if needs_groups or self._server.is_cluster or len(packet.body) > _MOST_BLOCKING_BYTES:
            return False
        timeout = send_timeout([packet], timeout)
        try:
            if stream.is_shared or packet.delay:
                arguments = (stream.key, stream.delayed, *self._arguments(stream, [packet]))
                return bool(self._blocking.run(timeout, scripts.SEND, 2, *arguments))
            headers = stored_headers.dump(packet.headers)
            fields = (b"id", packet.id, b"headers", headers, b"body", packet.body)
            self._blocking.call(timeout, "XADD", stream.key, b"*", *fields)
        except TransportError as error:
            raise _for_sender(error, packet) from None
        return True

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

    async def close(self) -> None:
        self._blocking.close()
        await self._client.close()

    async def _send(
        self, stream: Stream, packets: list[Packet], deadline: float
    ) -> TransportError | None:
        try:
            if stream.is_shared and not self._has_groups:
                await self._ensure_groups(timeout=min(deadline - monotonic(), REPLY_TIMEOUT))
            arguments = self._arguments(stream, packets)
            timeout = send_timeout(packets, deadline - monotonic())
            if await self._client.run(scripts.SEND, stream, *arguments, timeout=timeout):
                return None
        except TransportError as error:
            return error
        self._has_groups = False
        return MessageRejected(
            f"No group reads the stream {stream.key!r}. Start a subscriber first."
        )

    def _arguments(self, stream: Stream, packets: Iterable[Packet]) -> tuple[int, bytes]:
        parts: list[bytes] = []
        for packet in packets:
            head, delay_ms = packet.id, 0
            if packet.delay:  # The token keeps equal messages apart, and equal times in order.
                head = f"{self._sender}{next(self._sent):012x}{json.dumps(packet.id)}"
                delay_ms = ceil(packet.delay * 1000)
            name, headers, body = head.encode(), stored_headers.dump(packet.headers), packet.body
            parts += (
                _FRAME.pack(delay_ms, len(name), len(headers), len(body)),
                name,
                headers,
                body,
            )
        return int(stream.is_shared), b"".join(parts)

    async def _ensure_groups(
        self, create: bool = False, timeout: float = REPLY_TIMEOUT, also: str | None = None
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


def _for_sender(error: TransportError, packet: Packet) -> TransportError:
    return OutcomeUnknown(str(error), packet.id) if isinstance(error, NoReply) else error
