"""Noticing within seconds that the broker has gone silent.

A heartbeat short enough for that would also have the broker drop a worker that stalls for a
moment. So the heartbeat stays long, and a connection that has been quiet asks a question.
"""

import asyncio
import math
import ssl
from collections.abc import Awaitable
from typing import Any

from aiormq import exceptions as amqp_errors
from aiormq.abc import AbstractChannel, AbstractConnection
from aiormq.connection import TransportFactory
from yarl import URL

# Silence is counted in these and not by the clock, so that a stall of our own is not taken for it.
_TICK = 1.0
_CHUNK = 64 * 1024


class _Reader(asyncio.StreamReader):
    bytes_heard = 0
    _chunk = b""
    _offset = 0

    def feed_data(self, data: Any) -> None:
        self.bytes_heard += len(data)
        super().feed_data(data)

    async def readexactly(self, n: int) -> bytes:
        """aiormq makes nine small reads for each message, so they are sliced from one large one."""
        if self._offset + n > len(self._chunk):
            chunk = self._chunk[self._offset :] + await self.read(_CHUNK)
            self._chunk, self._offset = chunk + await super().readexactly(max(0, n - len(chunk))), 0
        start = self._offset
        self._offset = end = start + n
        return self._chunk[start:end]

    def at_eof(self) -> bool:
        """aiormq turns an end that it sees coming into a bare `Exception` or `StopAsyncIteration`,
        and one that it runs into, into a connection error."""
        return False


class WatchedSocket(TransportFactory):
    """The socket of one connection."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._reader = _Reader()
        self._transport: asyncio.Transport | None = None
        self._channel: AbstractChannel | None = None

    async def create(
        self, url: URL, **kwargs: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        assert url.host and url.port
        loop = asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(self._reader)
        try:
            self._transport, _ = await loop.create_connection(
                lambda: protocol, url.host, url.port, ssl=self._tls
            )
        except OSError as error:
            raise amqp_errors.AMQPConnectionError(*error.args) from error
        return self._reader, asyncio.StreamWriter(self._transport, protocol, self._reader, loop)

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    async def watch(self, connection: AbstractConnection, patience: float) -> None:
        """Ends the connection once a question has met `patience` seconds of silence."""
        question: asyncio.Future[None] | None = None
        silent_ticks = 0
        while silent_ticks <= math.ceil(patience / _TICK):
            heard, unsent = self._reader.bytes_heard, self._unsent()
            await asyncio.sleep(_TICK)
            if not connection.is_opened:
                return
            # Behind a large message on a slow link, the only sign of life is that it is leaving.
            is_alive = self._reader.bytes_heard > heard or self._unsent() < unsent
            if is_alive or await _is_blocked(connection):
                silent_ticks = 0
                continue
            silent_ticks += 1
            if question is None or question.done():
                question = start_quietly(self._ask(connection))
        self._reader.set_exception(amqp_errors.AMQPError(f"it was silent for {patience:g}s"))
        self.abort()

    def _unsent(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    async def _ask(self, connection: AbstractConnection) -> None:
        """On a channel of its own, so that the answer waits for no queue."""
        if self._channel is None or self._channel.is_closed:
            self._channel = await connection.channel(publisher_confirms=False)
        else:
            await self._channel.basic_qos(prefetch_count=1)


async def _is_blocked(connection: AbstractConnection) -> bool:
    """Under an alarm the broker says so, and then reads nothing from a publisher."""
    try:
        async with asyncio.timeout(0):
            await connection.ready()
    except TimeoutError:
        return True
    return False


def start_quietly[T](work: Awaitable[T]) -> asyncio.Future[T]:
    """For work whose failure is of no interest."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
