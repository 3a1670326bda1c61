"""Commands from the I/O loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

import redis.asyncio as aioredis
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from messenger.threads import ThreadPool
from messenger_transports.patience import REPLY_TIMEOUT
from messenger_transports.redis import scripts
from messenger_transports.redis.options import Stream
from messenger_transports.redis.server import (
    REDIS_ERRORS,
    Address,
    Server,
    may_have_moved,
    parse_info,
)

_CONNECT_TIMEOUT = 4.0


class Client:
    def __init__(self, server: Server) -> None:
        self.name = server.name
        self._server = server
        self._redis: Any = None
        self._connecting = asyncio.Lock()

    @asynccontextmanager
    async def use(self, stream: Stream, timeout: float = REPLY_TIMEOUT) -> AsyncIterator[Any]:
        connected = None
        try:
            async with asyncio.timeout(timeout):
                connected = self._redis or await self._connect(stream)
                yield connected
        except REDIS_ERRORS as error:
            translated = self._server.translate(error, was_sent=connected is not None)
            if may_have_moved(error, translated) and connected is self._redis:
                await self.close()
            raise translated from None

    async def run(
        self, script: str, stream: Stream, *args: Any, timeout: float = REPLY_TIMEOUT
    ) -> Any:
        # EVAL and not EVALSHA: the scripts are short, and a failover empties the script cache.
        async with self.use(stream, timeout) as connected:
            return await connected.eval(script, 2, stream.key, stream.delayed, *args)

    async def run_after(
        self, wait: tuple[Any, ...], script: str, stream: Stream, *args: Any, timeout: float
    ) -> Any:
        """Sent behind a command that blocks, so that the server runs it the moment that ends."""
        async with self.use(stream, timeout) as connected:
            if self._server.is_cluster:  # Its pipelines take no scripts.
                await connected.execute_command(*wait)
                return await connected.eval(script, 2, stream.key, stream.delayed, *args)
            both = connected.pipeline(transaction=False).execute_command(*wait)
            both.eval(script, 2, stream.key, stream.delayed, *args)
            # Not raised by the pipeline, which would quote the whole script.
            *_, reply = await both.execute(raise_on_error=False)
            if isinstance(reply, Exception):
                raise reply
            return reply

    async def info(self, stream: Stream) -> dict[str, str]:
        return parse_info(await self.run(scripts.INFO, stream))

    async def close(self) -> None:
        connected, self._redis = self._redis, None
        if connected is not None:
            with suppress(*REDIS_ERRORS):
                await connected.aclose()

    async def _connect(self, stream: Stream) -> Any:
        async with asyncio.timeout(_CONNECT_TIMEOUT), self._connecting:
            if self._redis is None:
                connected = await self._build()
                try:
                    self._server.check_version(await connected.eval(scripts.INFO, 1, stream.key))
                    if self._server.is_cluster:
                        self._server.remember_nodes(connected)
                except BaseException:
                    await connected.aclose()
                    raise
                self._redis = connected
            return self._redis

    async def _build(self) -> Any:
        settings = {**self._server.settings, "max_connections": 1000}
        settings["socket_timeout"] = None  # `use` times each call as a whole.
        # The client would resend a command whose reply was lost, and we would not know.
        settings["retry"] = Retry(NoBackoff(), 0)
        if self._server.is_cluster:
            nodes = [ClusterNode(host, port) for host, port in self._server.hosts]
            self._server.try_last(self._server.hosts[0])  # In case it is the one that is silent.
            return aioredis.RedisCluster(
                startup_nodes=nodes, require_full_coverage=False, **settings
            )
        host, port = await self._master()
        settings["unix_socket_path"] = self._server.socket
        return aioredis.Redis(host=host, port=port, db=self._server.database, **settings)

    async def _master(self) -> Address:
        if not self._server.has_sentinels:
            return self._server.master()
        with closing(ThreadPool(1, "messenger-sentinel")) as thread:
            return await thread.run(self._server.master)
