"""Publishing on the caller's own thread, with kombu: one confirmed message at a time.

It goes to the node that the I/O loop is connected to, and leaves finding another to the loop.
"""

import ssl
from contextlib import suppress
from time import monotonic
from typing import Any

from amqp import Message, spec
from amqp.exceptions import AMQPError, ChannelError, MessageNacked
from kombu import Connection
from kombu.exceptions import KombuError

from messenger.transport import Packet
from messenger_transports.amqp.options import Server
from messenger_transports.amqp.publisher import CONTENT_TYPE, PERSISTENT, nacked, unconfirmed
from messenger_transports.amqp.topology import Address

_MOST_IDLE = 32
_TRUSTED_FOR = 0.1


class _Line:
    """A connection that one thread at a time uses. Nobody tends it, so it has no heartbeat."""

    def __init__(self, server: Server, timeout: float) -> None:
        self._connection = Connection(
            transport="pyamqp",
            hostname=server.address.rpartition(":")[0],
            port=server.port,
            userid=server.user,
            password=server.password,
            virtual_host=server.vhost,
            ssl=_ssl_options(server),
            connect_timeout=min(server.connect_timeout, timeout),
            transport_options={
                "read_timeout": timeout,
                "write_timeout": timeout,
                "client_properties": {"connection_name": server.connection_name},
            },
        )
        self._amqp = self._connection.ensure_connection(max_retries=0).connection
        self._amqp.on_blocked = lambda _: setattr(self, "_is_blocked", True)
        self._amqp.on_unblocked = lambda: setattr(self, "_is_blocked", False)
        self._is_blocked = False
        self._patience = server.connect_timeout
        self._channel = self._connection.channel()
        self._channel.confirm_select()
        self._answers: list[bool] = []
        self._channel.events["basic_ack"].add(lambda *_: self._answers.append(True))
        self._channel.events["basic_nack"].add(lambda *_: self._answers.append(False))
        self._returned: list[object] = []
        # With no listener, a return would raise before its confirm had been read.
        self._channel.events["basic_return"].add(lambda *frame: self._returned.append(frame))
        self._used_at = monotonic()

    def is_alive(self) -> bool:
        """Found out before sending, a dead connection leaves no doubt about the message."""
        if monotonic() - self._used_at > _TRUSTED_FOR:
            try:
                self._connection.drain_events(timeout=0)
            except TimeoutError, ssl.SSLWantReadError:
                return True
            except AMQPError, OSError:
                pass
            return False
        return True

    def publish(self, packet: Packet, address: Address, timeout: float) -> bool:
        message = Message(
            packet.body,
            content_type=CONTENT_TYPE,
            delivery_mode=PERSISTENT,
            application_headers=address.headers,
            message_id=packet.id,
            **address.properties,
        )
        self._returned.clear()
        deadline = monotonic() + timeout
        self._channel.basic_publish(
            message,
            address.exchange,
            address.routing_key,
            mandatory=address.is_mandatory,
            timeout=timeout,
        )
        while not self._answers:
            if (remaining := deadline - monotonic()) <= 0:
                raise TimeoutError
            # Silence that no alarm explains may be a dead link, so leave time to try another.
            self._amqp.drain_events(
                remaining if self._is_blocked else min(remaining, self._patience)
            )
        if not self._answers.pop():
            raise MessageNacked
        self._used_at = monotonic()
        return not self._returned

    def abandon(self) -> None:
        with suppress(AMQPError, OSError):
            self._connection.collect()

    def close(self) -> None:
        """Says goodbye without waiting for the reply, so it is safe to call on the I/O loop."""
        with suppress(AMQPError, OSError):
            self._amqp.send_method(spec.Connection.Close, "BsBB", (200, "", 0, 0))
        self.abandon()


class BlockingPublisher:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[_Line] = []
        self._most_idle = _MOST_IDLE

    def try_publish(self, packet: Packet, address: Address, timeout: float) -> bool:
        deadline = monotonic() + timeout
        if (line := self._take(timeout / 4)) is None:
            return False
        try:
            was_routed = line.publish(packet, address, deadline - monotonic())
        except BaseException as error:
            # The confirm may still come, and would be taken for the next message's.
            line.abandon()
            if isinstance(error, MessageNacked):
                raise nacked(address) from None
            if isinstance(error, ChannelError):
                return False
            if isinstance(error, AMQPError | OSError):
                cause = None if isinstance(error, TimeoutError) else str(error)
                raise unconfirmed(packet, cause) from None
            raise
        if len(self._idle) < self._most_idle:
            self._idle.append(line)
        else:
            line.close()
        return was_routed

    def close(self) -> None:
        self._most_idle = 0
        with suppress(IndexError):  # Other threads may be taking them too.
            while True:
                self._idle.pop().close()

    def _take(self, timeout: float) -> _Line | None:
        with suppress(IndexError):
            while not (line := self._idle.pop()).is_alive():
                line.abandon()
            return line
        try:
            return _Line(self._server, timeout)
        except KombuError, AMQPError, OSError:
            return None  # The I/O loop will try too, and knows how to say what is wrong.


def _ssl_options(server: Server) -> dict[str, Any] | None:
    if server.tls is None:
        return None
    return {
        "ca_certs": server.tls.cacert,
        "certfile": server.tls.cert,
        "keyfile": server.tls.key,
        "cert_reqs": ssl.CERT_REQUIRED if server.tls.verify else ssl.CERT_NONE,
        "server_hostname": server.host,
    }
