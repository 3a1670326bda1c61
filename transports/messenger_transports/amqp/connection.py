"""One connection to the broker, opened when it is needed, and its errors in our words."""

import asyncio
import logging
import math
import os
import ssl
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import cycle
from typing import Any, NamedTuple, cast

import aiormq
from aio_pika.abc import UnderlayConnection
from aiormq import Channel
from aiormq import exceptions as amqp_errors
from aiormq.abc import AbstractConnection
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_random
from yarl import URL

from messenger.errors import TransportError, TransportUnavailable
from messenger_transports.amqp.foreign import tolerate_undecodable_properties
from messenger_transports.amqp.options import Server
from messenger_transports.amqp.topology import Bind, Declaration, Exchange, Queue
from messenger_transports.amqp.watch import WatchedSocket, start_quietly

# They log with tracebacks what we go on to report in a sentence.
for _library in ("aiormq", "aio_pika", "amqp"):
    logging.getLogger(_library).addHandler(logging.NullHandler())

tolerate_undecodable_properties()

BROKER_ERRORS = (amqp_errors.AMQPError, OSError, RuntimeError, asyncio.CancelledError)
SETUP_ADVICE = "Run `messenger setup` to declare it."

_REPLY_TIMEOUT = 30.0
_CLOSE_TIMEOUT = 1.0
_CREATION_TIME = 8.0


def is_our_cancellation(error: BaseException) -> bool:
    """aiormq also raises `CancelledError`, in whoever was waiting on a channel that closes."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


def reply_text(error: BaseException) -> str:
    return str(error.args[-1] if error.args else "the connection was closed").rstrip(".")


class _Unqueued(aiormq.Connection):
    # With the usual ten places, a batch of publishes takes turns at a lock, and each is a write.
    FRAME_BUFFER_SIZE = 0


class _Underlay(UnderlayConnection):
    @classmethod
    async def make_connection(cls, url: URL, timeout: Any = None, **kwargs: Any) -> _Unqueued:
        connection = _Unqueued(url, **kwargs)
        await connection.connect()
        return connection


async def _ignore(closing: asyncio.Future[Any]) -> None:
    """Whoever next uses a closed connection finds out, so asyncio need not log the error."""
    if not closing.cancelled():
        closing.exception()


class _Opened(NamedTuple):
    underlay: UnderlayConnection
    socket: WatchedSocket
    watching: asyncio.Task[None]


class Connection:
    """Not aio-pika's robust one, which waits with no deadline and hides lost deliveries."""

    def __init__(self, servers: Sequence[Server]) -> None:
        self.server = servers[0]
        """The one that it is connected to, or tried last."""
        self._servers = servers
        # After a failure the next is tried first, even if a deadline cut that try short.
        self._turns = cycle(servers)
        self._opened: _Opened | None = None
        self._connecting = asyncio.Lock()

    async def channel(self, *, confirms: bool = False, within: float = math.inf) -> Channel:
        """Each host gets an equal share of `connect_timeout`, or of `within` if that is less."""
        async with self._connecting:
            connection = self._open() or await self._connect_to_any(within)
        # Prefetch already bounds what arrives, so frames need not queue for a place.
        channel = await connection.channel(publisher_confirms=confirms, frame_buffer_size=0)
        return cast(Channel, channel)

    @asynccontextmanager
    async def asking(self, timeout: float = _REPLY_TIMEOUT) -> AsyncIterator[None]:
        """Puts a deadline on the calls inside, and turns their errors into `TransportError`s."""
        try:
            async with asyncio.timeout(timeout):
                yield
        except BROKER_ERRORS as error:
            if is_our_cancellation(error):
                raise
            raise self._translate(error) from None

    @asynccontextmanager
    async def scratch_channel(self) -> AsyncIterator[Channel]:
        """For calls that the broker may answer by closing the channel, as it does on any error."""
        channel = await self.channel()
        yield channel
        # After an error it is closed already. A close that is cancelled would be sent twice, and
        # the broker answers that by closing the connection.
        await close_quietly(channel.close())

    async def declare(self, declarations: Iterable[Declaration]) -> None:
        remaining = deque(declarations)
        # A quorum queue that another process is in the middle of creating is "not found".
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(amqp_errors.ChannelNotFoundEntity),
            wait=wait_random(0.02, 0.1),
            stop=stop_after_delay(_CREATION_TIME),
            reraise=True,
        ):
            with attempt:
                async with self.scratch_channel() as channel:
                    while remaining:
                        await _declare(channel, remaining[0])
                        remaining.popleft()

    async def count_ready(self, queue: str) -> int | None:
        """None if there is no such queue."""
        with suppress(amqp_errors.ChannelNotFoundEntity):
            async with self.scratch_channel() as channel:
                declared = await channel.queue_declare(queue, passive=True)
            return declared.message_count or 0
        return None

    async def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.watching.cancel()
            try:
                await close_quietly(opened.underlay.close(amqp_errors.ConnectionClosed))
            finally:
                opened.socket.abort()

    def _open(self) -> AbstractConnection | None:
        if self._opened and self._opened.underlay.connection.is_opened:
            return self._opened.underlay.connection
        return None

    async def _connect_to_any(self, within: float) -> AbstractConnection:
        await self.close()
        share = min(self.server.connect_timeout, within) / len(self._servers)
        refusal: TransportError | None = None
        for tries_left in reversed(range(len(self._servers))):
            self.server = next(self._turns)
            try:
                async with self.asking(share):
                    return await self._connect()
            except TransportUnavailable:
                if not tries_left and refusal is None:
                    raise
            except TransportError as error:  # It says more than another node's being down does.
                refusal = error
        assert refusal is not None
        raise refusal

    async def _connect(self) -> AbstractConnection:
        tls = self.server.tls
        try:
            context = tls.context() if tls else None
        except OSError as error:
            raise TransportError(f"Cannot load the TLS cacert, cert or key: {error}.") from None
        socket = WatchedSocket(context)
        try:
            url = URL(self.server.url())
            underlay = await _Underlay.connect(url, _ignore, transport_factory=socket)
        except BaseException:
            socket.abort()
            raise
        watching = socket.watch(underlay.connection, self.server.connect_timeout)
        self._opened = _Opened(underlay, socket, asyncio.create_task(watching))
        return underlay.connection

    def _translate(self, error: BaseException) -> TransportError:
        server, text = self.server, reply_text(error)
        broker = f"RabbitMQ at {server.address}"
        match error:
            case amqp_errors.ProbableAuthenticationError() | amqp_errors.AuthenticationError():
                return TransportError(
                    f"{broker} refused the login of {server.user!r}. Check the DSN's user and "
                    "password, and percent-encode any special characters in them."
                )
            case amqp_errors.InvalidFrameError() if "Connection.OpenOk" in text:
                return TransportError(
                    f"{broker} has no vhost {server.vhost!r}, or does not let {server.user!r} in. "
                    "The default vhost is written /%2f."
                )
            case amqp_errors.ChannelPreconditionFailed() if "inequivalent" in text:
                return TransportError(
                    f"{broker} has this already, with other settings: {text}. It is untouched. "
                    "Match them in `options`, use another name, or set `auto_setup: false` to "
                    "use it as it is."
                )
            case amqp_errors.ChannelNotFoundEntity():
                return TransportError(f"{broker} says: {text}. {SETUP_ADVICE}")
            case amqp_errors.ChannelClosed() if error.args and error.args[0] is not None:
                return TransportError(f"{broker} refused: {text}.")
            case _ if isinstance(error.__cause__, ssl.SSLError):
                return TransportError(
                    f"TLS with {broker} failed: {text}. Check the port and `options.cacert`."
                )
            case TimeoutError():
                text = "it did not answer in time"
            case OSError(errno=int(number)) if number > 0:
                text = os.strerror(number)
        addresses = ", ".join(each.address for each in self._servers)
        return TransportUnavailable(
            f"Cannot reach RabbitMQ at {addresses}: {text}. "
            "Check that it is running and that the DSN is right."
        )


async def close_quietly(closing: Awaitable[object]) -> None:
    """Say goodbye, but wait only briefly: a broker under an alarm does not answer."""
    await asyncio.wait([start_quietly(closing)], timeout=_CLOSE_TIMEOUT)


async def _declare(channel: Channel, declaration: Declaration) -> None:
    match declaration:
        case Exchange(name, kind, arguments):
            await channel.exchange_declare(
                name, exchange_type=kind, durable=True, arguments=arguments
            )
        case Queue(name, arguments):
            await channel.queue_declare(name, durable=True, arguments=arguments)
        case Bind(source, destination, key, arguments, to_exchange):
            bind = channel.exchange_bind if to_exchange else channel.queue_bind
            await bind(destination, source, key, arguments=arguments)
