"""Publishing on the I/O loop: persistent, mandatory, and with the confirms overlapping."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from time import monotonic
from typing import Any

from aiormq import Channel
from aiormq import exceptions as amqp_errors
from pamqp import encode
from pamqp.commands import Basic

from messenger.errors import MessageRejected, OutcomeUnknown, TransportError, TransportUnavailable
from messenger.transport import Headers, Packet
from messenger_transports.amqp.connection import (
    BROKER_ERRORS,
    SETUP_ADVICE,
    Connection,
    is_our_cancellation,
    reply_text,
)
from messenger_transports.amqp.declarer import Declarer
from messenger_transports.amqp.topology import Address, Topology

PERSISTENT = 2
CONTENT_TYPE = "application/json"

Result = TransportError | None


class _NoDestination(MessageRejected):
    """Declaring again may mend this one."""


def _properties(message_id: str, headers: Headers, **more: Any) -> Basic.Properties:
    return Basic.Properties(
        content_type=CONTENT_TYPE,
        delivery_mode=PERSISTENT,
        headers=headers,
        message_id=message_id,
        **more,
    )


@lru_cache(maxsize=1024)
def _encoded_up_to_the_id(headers: tuple[tuple[str, str], ...]) -> bytes:
    return _properties("id", dict(headers)).marshal().removesuffix(encode.short_string("id"))


class _UsualProperties(Basic.Properties):
    """Most messages of a type differ only in their id, which comes last, so the rest is reused."""

    def __init__(self, message_id: str, headers: Headers) -> None:
        self.message_id = message_id
        self._start = _encoded_up_to_the_id(tuple(headers.items()))

    def marshal(self) -> bytes:
        return self._start + encode.short_string(self.message_id or "")


def nacked(address: Address) -> MessageRejected:
    return MessageRejected(
        f"RabbitMQ refused the message for {address.exchange or address.routing_key!r}. "
        "A queue there is full, or has lost its leader."
    )


def unconfirmed(packet: Packet, cause: str | None = None) -> OutcomeUnknown:
    cause = cause or "it did not answer in time, and may be short of memory or disk"
    return OutcomeUnknown(f"RabbitMQ did not confirm the message: {cause}.", packet.id)


class Publisher:
    def __init__(self, connection: Connection, topology: Topology, declarer: Declarer) -> None:
        self.was_answered = False
        """The last batch was answered by the broker."""
        self._connection = connection
        self._topology = topology
        self._declarer = declarer
        self._channel: Channel | None = None
        self._opening = asyncio.Lock()
        self._preparing = 0
        self._unconfirmed_ids: set[str] = set()

    @property
    def healthy_channel(self) -> Channel | None:
        """For any thread."""
        channel = self._channel
        return channel if self.was_answered and channel and not channel.is_closed else None

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[Result]:
        deadline = monotonic() + timeout
        results = await self._send(packets, deadline)
        missing = [i for i, result in enumerate(results) if isinstance(result, _NoDestination)]
        if missing and self._declarer.auto_setup:
            self._declarer.forget()
            try:
                again = await self._send([packets[i] for i in missing], deadline)
            except TransportError as error:
                again = [error] * len(missing)
            for index, result in zip(missing, again, strict=True):
                results[index] = result
        self.was_answered = not any(isinstance(result, OutcomeUnknown) for result in results)
        return results

    async def _send(self, packets: Sequence[Packet], deadline: float) -> list[Result]:
        channel, waited = self._channel, 0.0
        delays = any(packet.delay for packet in packets)
        is_ready = self._declarer.is_ready(delays=delays) and not self._preparing
        if channel is None or channel.is_closed or not is_ready:
            started = monotonic()
            self._preparing += 1  # Later batches queue up behind this one, to keep their order.
            try:
                async with self._connection.asking(deadline - started):
                    channel = await self._prepare(delays, deadline)
            finally:
                self._preparing -= 1
            waited = monotonic() - started
        results: list[Result] = []
        tasks = [asyncio.create_task(self._publish(channel, p, waited)) for p in packets]
        try:
            async with asyncio.timeout(deadline - monotonic()):
                for task in tasks:
                    results.append(await task)
        except TimeoutError:
            for packet, late in list(zip(packets, tasks, strict=True))[len(results) :]:
                is_answered = not late.cancel() and not late.cancelled()
                results.append(late.result() if is_answered else unconfirmed(packet))
        return results

    async def _prepare(self, delays: bool, deadline: float) -> Channel:
        async with self._opening:
            if self._channel is None or self._channel.is_closed:
                if self._channel is not None:
                    self._declarer.forget()  # It may be a new broker at the old address.
                self.was_answered = False
                self._channel = await self._connection.channel(
                    confirms=True, within=deadline - monotonic()
                )
            await self._declarer.ensure(self._connection, delays=delays)
            return self._channel

    async def _publish(self, channel: Channel, packet: Packet, waited: float) -> Result:
        try:
            address = self._topology.address(packet, waited)
        except MessageRejected as error:
            return error
        # aiormq finds the publish that was returned by its id, so equal ids must take turns.
        while packet.id in self._unconfirmed_ids:
            await asyncio.sleep(0.001)
        self._unconfirmed_ids.add(packet.id)
        headers, more = address.headers, address.properties
        is_usual = len(headers) == 1 and type(headers.get("type")) is str and not more
        try:
            await channel.basic_publish(
                packet.body,
                exchange=address.exchange,
                routing_key=address.routing_key,
                properties=(_UsualProperties if is_usual else _properties)(
                    packet.id, headers, **more
                ),
                mandatory=address.is_mandatory,
                wait=False,
            )
        except BROKER_ERRORS as error:
            if is_our_cancellation(error):
                raise
            return self._explain(error, packet, address)
        finally:
            self._unconfirmed_ids.discard(packet.id)
        return None

    def _explain(self, error: BaseException, packet: Packet, address: Address) -> TransportError:
        text = reply_text(error)
        match error:
            case amqp_errors.PublishError() if address.exchange:
                return _NoDestination(
                    f"No queue is bound to the exchange {address.exchange!r} for the routing key "
                    f"{address.routing_key!r}. Start a subscriber first, check its bindings, or "
                    "set `allow_no_subscribers: true`."
                )
            case amqp_errors.PublishError():
                return _NoDestination(
                    f"RabbitMQ has no queue {address.routing_key!r}. {SETUP_ADVICE}"
                )
            case amqp_errors.DeliveryError():
                return nacked(address)
            case amqp_errors.ChannelInvalidStateError():
                return TransportUnavailable("The connection to RabbitMQ closed before the send.")
            # One bad publish closes the channel for all; the text tells which was to blame.
            case amqp_errors.ChannelNotFoundEntity() if f"'{address.exchange}'" in text:
                return _NoDestination(f"RabbitMQ says: {text}. {SETUP_ADVICE}")
            case amqp_errors.ChannelClosed() if (
                f"'{address.exchange or 'amq.default'}'" in text
                or f"size {len(packet.body)} " in text
            ):
                return MessageRejected(f"RabbitMQ refused the message: {text}.")
        return unconfirmed(packet, text)
