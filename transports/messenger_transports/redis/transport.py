"""The Redis transport: its parts, put behind the port."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import compress
from math import ceil
from time import monotonic

from messenger.errors import MessageRejected, OutcomeUnknown, TransportError, TransportUnavailable
from messenger.transport import Packet, TransportConfig
from messenger.units import LONGEST
from messenger_transports import stored_headers, topics
from messenger_transports.patience import REPLY_TIMEOUT, send_timeout
from messenger_transports.redis import scripts
from messenger_transports.redis.blocking import BlockingClient
from messenger_transports.redis.client import Client
from messenger_transports.redis.entries import Packer, routing_key_for
from messenger_transports.redis.inspection import Inspection
from messenger_transports.redis.options import Layout, RedisOptions, Stream
from messenger_transports.redis.receiver import RedisReceiver
from messenger_transports.redis.server import NoReply, Server

_SYMFONY_REDELIVER_TIMEOUT = 3600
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
        self._pack = Packer().pack
        self._allow_no_subscribers = options.allow_no_subscribers
        self._bindings = b"#\n"  # Of the shared stream's groups, when we last heard.
        self.queues = self._layout.queues if options.consume else []
        self.lease = options.redeliver_timeout or options.lease
        self._lease_ms = ceil(self.lease * 1000)
        self._php_lease_ms = ceil((options.redeliver_timeout or _SYMFONY_REDELIVER_TIMEOUT) * 1000)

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
                errors = await self._send(stream, [packets[i] for i in indexes], deadline)
                for index, error in zip(indexes, errors, strict=True):
                    results[index] = error
        finally:
            self._sending.release()
        return results

    def try_send(self, packet: Packet, timeout: float) -> bool:
        stream = self._layout.destination(packet.queue)
        bindings = self._bindings
        needs_groups = stream.is_shared and not (
            self._has_groups and _has_reader(stream, bindings, packet)
        )
        if needs_groups or self._server.is_cluster or len(packet.body) > _MOST_BLOCKING_BYTES:
            return False
        timeout = send_timeout([packet], timeout)
        try:
            if stream.is_shared or packet.delay:
                arguments = (stream.kind, bindings, self._pack(stream, [packet]))
                keys = (2, stream.key, stream.delayed)
                return bool(self._blocking.run(timeout, scripts.SEND, *keys, *arguments) == 1)
            headers = stored_headers.dump(packet.headers)
            fields = (b"id", packet.id, b"headers", headers, b"body", packet.body)
            self._blocking.call(timeout, "XADD", stream.key, b"*", *fields)
        except TransportError as error:
            raise _for_sender(error, packet) from None
        return True

    def queues_for(self, packet: Packet) -> list[str]:
        if self._layout.shared is None:
            return list(self.queues)[:1]
        bound, key = self._layout.binding_keys, routing_key_for(packet)
        return [queue for queue in self.queues if topics.matches(bound.get(queue) or ["#"], key)]

    async def receiver(self, queue: str) -> RedisReceiver:
        await (create_groups := partial(self._ensure_groups, also=queue))()
        streams = self._layout.sources(queue)
        return RedisReceiver(
            self._client, streams, queue, self._lease_ms, self._php_lease_ms, create_groups
        )

    async def setup(self) -> None:
        await self._ensure_groups(replace=True)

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
    ) -> list[TransportError | None]:
        try:
            if stream.is_shared and not self._has_groups:
                await self._ensure_groups(timeout=min(deadline - monotonic(), REPLY_TIMEOUT))
            while True:
                bindings = self._bindings
                wanted = [_has_reader(stream, bindings, packet) for packet in packets]
                arguments = (stream.kind, bindings, self._pack(stream, compress(packets, wanted)))
                timeout = send_timeout(packets, deadline - monotonic())
                reply = await self._client.run(scripts.SEND, stream, *arguments, timeout=timeout)
                if reply == 1:
                    break
                self._bindings = reply
                if not reply and self._layout.queues:  # Our own groups have been deleted.
                    await self._ensure_groups(timeout=min(deadline - monotonic(), REPLY_TIMEOUT))
        except TransportError as error:
            return [_for_sender(error, packet) for packet in packets]
        return [
            None if is_wanted or self._allow_no_subscribers else _no_reader(stream, packet)
            for packet, is_wanted in zip(packets, wanted, strict=True)
        ]

    async def _ensure_groups(
        self, replace: bool = False, timeout: float = REPLY_TIMEOUT, also: str | None = None
    ) -> None:
        queues = self._layout.queues
        for queue in dict.fromkeys(filter(None, (*queues, also))):
            # The suspects' stream is ours alone, and most queues never need one.
            may_add = self._auto_setup or queue not in queues
            action = "replace" if replace else "add" if may_add else "look"
            for stream in self._layout.sources(queue):
                keys = self._layout.binding_keys.get(queue, []) if stream.is_shared else []
                if not await self._client.run(
                    scripts.CREATE_GROUP, stream, queue, action, *keys, timeout=timeout
                ):
                    raise TransportError(
                        f"{self._client.name} has no group {queue!r} on {stream.key!r}, and "
                        "`auto_setup` is off. Run `messenger setup` to create it."
                    )
        self._has_groups = True


def _has_reader(stream: Stream, bindings: bytes, packet: Packet) -> bool:
    return not stream.is_shared or _is_bound(bindings, routing_key_for(packet))


@lru_cache(maxsize=1024)
def _is_bound(bindings: bytes, routing_key: str) -> bool:
    return topics.matches(bindings.decode(errors="replace").split("\n")[:-1], routing_key)


def _no_reader(stream: Stream, packet: Packet) -> MessageRejected:
    return MessageRejected(
        f"No group reads the stream {stream.key!r} for the routing key "
        f"{routing_key_for(packet)!r}. Start a subscriber first, check its `binding_keys`, or "
        "set `allow_no_subscribers: true`."
    )


def _for_sender(error: TransportError, packet: Packet) -> TransportError:
    return OutcomeUnknown(str(error), packet.id) if isinstance(error, NoReply) else error
