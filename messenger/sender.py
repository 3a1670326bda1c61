"""Deciding where one bus's envelope goes, and sending it there."""

import asyncio
from collections.abc import Awaitable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from messenger import headers as wire
from messenger.codec import encode
from messenger.envelope import Envelope, Status
from messenger.errors import RoutingError, suggest
from messenger.events import LifecycleEvent
from messenger.link import Link, SendResult
from messenger.message import wire_name
from messenger.plans import Send
from messenger.response import AfterResponse
from messenger.routing import Routing
from messenger.shared.unique import unique_for
from messenger.stamps import (
    CauseStamp,
    DelayStamp,
    QueueStamp,
    RoutingKeyStamp,
    TransportStamp,
    UniqueStamp,
)
from messenger.transport import Headers, Packet

AnyEnvelope = Envelope[Any]

# A backend that stores our headers inside JSON may double them, by escaping.
_GROWTH = 2 * wire.MAX_BYTES


@dataclass
class Route:
    links: tuple[Link, ...] = ()
    sync_transport: str | None = None
    is_deferred: bool = False

    def __post_init__(self) -> None:
        self.runs_inline = not self.links or self.sync_transport is not None
        self.sent_stamps = tuple(link.sent_stamp for link in self.links)

    @property
    def waits_for_response(self) -> bool:
        return self.is_deferred and AfterResponse.is_collecting()


class Sender:
    def __init__(
        self,
        bus: str,
        routing: Routing,
        transports: Mapping[str, Link | None],
        *,
        deferred: Collection[str],
        is_default_bus: bool,
        sends: bool,
        allow_no_senders: bool,
    ) -> None:
        """In `transports`, None is a `sync://` one, or one of the `deferred`."""
        self.bytes_encoded = 0
        self._bus = bus
        self._name_on_wire = None if is_default_bus else bus
        self._routing = routing
        self._transports = transports
        self._deferred = deferred
        self._sends = sends
        self._allow_no_senders = allow_no_senders
        self._routes: dict[type, Route] = {}

    def route(self, envelope: AnyEnvelope) -> Route:
        message_class = type(envelope.message)
        if envelope.stamps and (chosen := envelope.last(TransportStamp)):
            route = self._route_to(chosen.names)
        elif message_class in self._routes:
            route = self._routes[message_class]
        elif issubclass(message_class, LifecycleEvent):
            route = Route()
        else:
            names = self._routing.transports_for(message_class)
            if not names and not self._allow_no_senders:
                raise RoutingError(
                    f"{wire_name(message_class)} has no route, and the bus {self._bus!r} has "
                    "allow_no_senders: false. Add it under `routing`."
                )
            route = self._routes[message_class] = self._route_to(names)
        if route.runs_inline:
            self._check_inline(envelope, route)
        return route

    def _route_to(self, names: Sequence[str]) -> Route:
        for name in names:
            if name not in self._transports:
                raise RoutingError(
                    f"There is no transport {name!r}. {suggest(name, self._transports)}"
                )
        chosen = {name: self._transports[name] for name in names if self._sends}
        inline = next((name for name, link in chosen.items() if not link), None)
        return Route(tuple(filter(None, chosen.values())), inline, inline in self._deferred)

    def _check_inline(self, envelope: AnyEnvelope, route: Route) -> None:
        if route.sync_transport:
            # It stands in for a queue, so refuse as one would.
            encode(envelope, self._name_on_wire)
        if not envelope.stamps:
            return
        if (delay := envelope.last(DelayStamp)) and delay.seconds:
            wanted = "a delay"
        elif envelope.last(QueueStamp) and not route.links and not route.sync_transport:
            wanted = "a queue"
        else:
            return
        raise RoutingError(
            f"{wire_name(type(envelope.message))} would be handled inline, so it cannot have "
            f"{wanted}. Route it to a transport that has queues."
        )

    def is_routed(self, envelope: AnyEnvelope) -> bool:
        try:
            return not self.route(envelope).runs_inline
        except Exception:  # A middleware may yet route it; if none does, the stack raises this.
            return False

    def _packet(self, envelope: AnyEnvelope, route: Route) -> Packet:
        packet = new_packet(envelope.id, *encode(envelope, self._name_on_wire))
        if envelope.stamps:
            if cause := envelope.last(CauseStamp):
                ids = {wire.CORRELATION: cause.correlation_id, wire.CAUSATION: cause.causation_id}
                packet.headers |= {name: id for name, id in ids.items() if id}
            if delay := envelope.last(DelayStamp):
                packet.delay = delay.seconds
            if queue := envelope.last(QueueStamp):
                packet.queue = queue.name
            if routing_key := envelope.last(RoutingKeyStamp):
                packet.routing_key = routing_key.key
        for link in route.links:
            link.check(packet)
        self.bytes_encoded += len(packet.body)
        return packet

    def plan(self, envelope: AnyEnvelope, route: Route) -> Send:
        """Checked as a send would be, and ready to be sent later."""
        packet = self._packet(envelope, route)
        names = [link.name for link in route.links]
        send = Send(
            packet.id,
            packet.body,
            packet.headers,
            (*names, route.sync_transport) if route.sync_transport else tuple(names),
            packet.queue,
            packet.routing_key,
            packet.delay,
            message=envelope.message,
        )
        if envelope.stamps and (stamp := envelope.last(UniqueStamp)):
            send.unique = unique_for(stamp, packet.subject, packet.delay, packet.body)
        return send

    def send_blocking(self, envelope: AnyEnvelope, route: Route) -> AnyEnvelope:
        packet = self._packet(envelope, route)
        return _sent(envelope, route, [link.send_blocking(packet) for link in route.links])

    def start_send(self, envelope: AnyEnvelope, route: Route) -> Awaitable[AnyEnvelope]:
        packet = self._packet(envelope, route)
        return _confirmed(envelope, route, [link.submit(packet) for link in route.links])


async def _confirmed(
    envelope: AnyEnvelope, route: Route, pending: list[asyncio.Future[SendResult]]
) -> AnyEnvelope:
    results = []
    for future in pending:  # A comprehension that awaits is a coroutine of its own.
        results.append(await future)
    return _sent(envelope, route, results)


def _sent(envelope: AnyEnvelope, route: Route, results: list[SendResult]) -> AnyEnvelope:
    if any(results):
        raise_unsent(envelope.id, route.links, results)
    stamps = envelope.stamps + route.sent_stamps
    return Envelope(envelope.message, envelope.id, stamps, Status.SENT, envelope.attempt)


def new_packet(id: str, body: bytes, headers: Headers) -> Packet:
    return Packet(id, body, headers, spare_bytes=_GROWTH, subject=headers[wire.TYPE])


def raise_unsent(id: str, links: Sequence[Link], results: list[SendResult]) -> None:
    for error in results:
        if error is not None:
            # One outage gives a whole batch the same error, and each caller needs its own.
            error = copy(error)
            if sent := [link.name for link, e in zip(links, results, strict=True) if not e]:
                error.add_note(f"It was sent to {', '.join(sent)}, with id={id!r}.")
            raise error
