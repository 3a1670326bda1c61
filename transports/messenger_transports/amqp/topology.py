"""What a transport declares on the broker, and where each packet is published. Version 1.

    publish ─▶ exchange ─▶ QUEUE ─ rejected by the broker ─▶ QUEUE.dlq
    delayed ─▶ APP.delay.v1.7000ms ─▶ … ─▶ APP.delay.v1.10ms ─▶ APP.delay.v1.due ─▶ QUEUE

Each rung is a headers exchange with a TTL queue. A message that has the rung's header waits in the
queue, which then dead-letters it to the rung below; one that has not goes straight there.
A queue's arguments cannot change once it exists, so changing them here needs new names.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from messenger.errors import MessageRejected
from messenger.transport import Headers, Packet, TransportConfig, dead_letter_queue, suspect_queue
from messenger_transports import topics
from messenger_transports.amqp import ladder
from messenger_transports.amqp.options import (
    AmqpOptions,
    Binding,
    ExchangeOptions,
    QueueOptions,
    split_path,
)

LADDER_HEADER_PREFIX = "messenger-delay-"
_DESTINATION = f"{LADDER_HEADER_PREFIX}to"

_VALID_NAME = re.compile(r"[A-Za-z0-9_.:@#,/+ -]{1,80}")
_LONGEST_KEY = 255
_SYMFONY_NAME = "messages"

# To the broker, a clean hand-back or a look at a parked message is a failed delivery, and 4.x
# allows 20 by default. -1 would mean "none at all" on RabbitMQ 3.
_NO_DELIVERY_LIMIT = 2**31 - 1
_KEEPS_ALL = {"x-queue-type": "quorum", "x-delivery-limit": _NO_DELIVERY_LIMIT}
# Without both of these, a dead letter is forgotten before its next queue has confirmed it.
_SAFE_DEAD_LETTERING = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}


@dataclass(frozen=True)
class Exchange:
    name: str
    type: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Queue:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Bind:
    source: str
    destination: str
    key: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    to_exchange: bool = False


Declaration = Exchange | Queue | Bind


class Address(NamedTuple):
    exchange: str
    routing_key: str
    headers: Headers
    properties: dict[str, Any]
    """Those besides the id, the content type and the delivery mode."""
    is_mandatory: bool = True


class Topology:
    def __init__(self, config: TransportConfig, options: AmqpOptions) -> None:
        self._delay = f"{config.require_app_name()}.delay.v1"
        self._options = options
        self._peer = config.serializer if config.serializer in ("symfony", "celery") else None
        declared = options.queues or {}
        self.queues = {q: declared.get(q, QueueOptions()) for q in _queue_names(config, options)}
        # The default queue has all of Celery's other tasks too, which a worker of ours would park.
        is_celerys = self._peer == "celery" and options.queues is None
        self.is_consumed = not is_celerys if options.consume is None else options.consume
        self._exchange_name, self._exchange = _exchange(config, options, self.queues)
        for name in (*self.queues, self._exchange_name or "none"):
            if not _VALID_NAME.fullmatch(name):
                problem = "takes up to 80 letters, digits and any of _.:@#,/+-"
                raise config.error(f"{name!r} cannot be a name on RabbitMQ, which {problem}")
        if not self._exchange_name and not self.queues:
            raise config.error("with no queues, it needs an `exchange` to publish to", "options")
        for name, queue in self.queues.items():
            if not self._exchange_name and (queue.binding_keys or queue.binding_arguments):
                problem = "there is no `exchange` to bind this queue to"
                raise config.error(problem, "options", "queues", name)
        self._first_queue = next(iter(self.queues), None)
        self._default_key = self._default_routing_key()
        self._lanes = self._exchange_lanes()

    def address(self, packet: Packet, waited: float = 0) -> Address:
        """`waited` is how much of the packet's delay has already gone by."""
        queue = packet.queue or (None if self._exchange_name else self._first_queue)
        key = queue or self._routing_key(packet)
        is_task = self._peer == "celery"
        properties = {"correlation_id": packet.id, "content_encoding": "utf-8"} if is_task else {}
        if not packet.delay:
            is_mandatory = bool(queue) or not self._options.allow_no_subscribers
            exchange = "" if queue else self._exchange_name
            return Address(exchange, key, packet.headers, properties, is_mandatory)
        # Even if its time is up, so that a slow declaration does not change what is refused.
        stops = ladder.stops(max(packet.delay - waited, 0.001), packet.leeway)
        headers = {**packet.headers, **dict.fromkeys(map(_rung_header, stops), "1")}
        headers[_DESTINATION] = queue or self._lane_for(key)
        return Address(self._rung(stops[0]), key, headers, properties)

    def queues_for(self, packet: Packet) -> list[str]:
        """What the broker would make of the bindings."""
        if not self._exchange_name:
            return list(self.queues)[:1]
        if self._exchange.type == "fanout":
            return list(self.queues)
        if self._exchange.type == "headers":
            return [n for n, queue in self.queues.items() if _takes(queue, packet.headers)]
        key, bound = self._routing_key(packet), zip(self.queues, self._lanes.values(), strict=True)
        return [name for name, keys in bound if self._reaches(keys, key)]

    def for_work(self) -> Iterator[Declaration]:
        if self._exchange_name:
            # The broker's own exchanges exist already, and may not be declared.
            if not self._exchange_name.startswith("amq."):
                yield Exchange(self._exchange_name, self._exchange.type, self._exchange.arguments)
            for source, binding in self._exchange.bindings.items():
                for key in binding.binding_keys or [""]:
                    arguments = binding.binding_arguments
                    yield Bind(source, self._exchange_name, key, arguments, to_exchange=True)
        for name, queue in self.queues.items():
            dead = dead_letter_queue(name)
            yield Exchange(dead, "fanout")
            yield Queue(dead, _KEEPS_ALL)
            yield Bind(dead, dead)
            yield Queue(suspect_queue(name), _KEEPS_ALL)
            yield Queue(name, self._queue_arguments(name, queue))
            for key in self._binding_keys(name, queue) if self._exchange_name else ():
                yield Bind(self._exchange_name, name, key, queue.binding_arguments)

    def for_delays(self) -> Iterator[Declaration]:
        """From the bottom up, so that nothing can enter before it has somewhere to go.

        A rung holds on to what it cannot pass on, and 32 such messages stop it for everyone. So
        the bottom always takes a message: into its queue, else that queue's dead letters, else
        `orphans`. A destination that may refuse has a lane of its own to hold up.
        """
        due, missed, orphans = (f"{self._delay}.{part}" for part in ("due", "missed", "orphans"))
        yield Exchange(orphans, "fanout")
        yield Queue(orphans, _KEEPS_ALL)
        yield Bind(orphans, orphans)
        yield Exchange(missed, "headers", {"alternate-exchange": orphans})
        yield Exchange(due, "headers", {"alternate-exchange": missed})
        for name, queue in self.queues.items():
            yield _matching(missed, dead_letter_queue(name), _DESTINATION, name)
            if {"x-max-length", "x-max-length-bytes"} & queue.arguments.keys():
                yield _waiting_room(self._lane(name, "queue"), 1, "", routing_key=name)
                yield _matching(due, self._lane(name, "queue"), _DESTINATION, name)
            else:
                yield _matching(due, name, _DESTINATION, name)
        if self._exchange_name:
            for lane in (self._lane(self._exchange_name), *self._lanes):
                yield _waiting_room(lane, 1, self._exchange_name)
                yield _matching(due, lane, _DESTINATION, lane)
            if self._options.allow_no_subscribers:
                yield from self._lane_to_anyone(due)
        below = due
        for milliseconds in ladder.RUNGS:
            rung = self._rung(milliseconds)
            yield _waiting_room(rung, milliseconds, below)
            yield Exchange(rung, "headers", {"alternate-exchange": below})
            yield _matching(rung, rung, _rung_header(milliseconds), "1")
            below = rung

    def _rung(self, milliseconds: int) -> str:
        return f"{self._delay}.{milliseconds}ms"

    def _lane(self, name: str, kind: str = "exchange") -> str:
        return f"{self._delay}.to-{kind}.{name}"

    def _exchange_lanes(self) -> dict[str, list[str]]:
        """A lane for each of our queues, with the keys that reach it. Other keys share one more,
        so that a message that nobody takes holds up none that we know somebody does."""
        if not self._exchange_name or self._exchange.type not in ("direct", "topic"):
            return {}
        return {
            f"{self._lane(self._exchange_name)}.for.{name}": self._binding_keys(name, queue)
            for name, queue in self.queues.items()
        }

    def _reaches(self, keys: list[str], key: str) -> bool:
        return topics.matches(keys, key) if self._exchange.type == "topic" else key in keys

    def _lane_for(self, key: str) -> str:
        ours = (lane for lane, keys in self._lanes.items() if self._reaches(keys, key))
        kind = "anyone" if self._options.allow_no_subscribers else "exchange"
        return next(ours, self._lane(self._exchange_name, kind))

    def _lane_to_anyone(self, due: str) -> Iterator[Declaration]:
        """A copy goes to a queue that drops it, so the lane never waits for a subscriber."""
        lane, nobody = self._lane(self._exchange_name, "anyone"), f"{self._delay}.nobody"
        yield Exchange(lane, "fanout")
        yield Queue(nobody, {"x-queue-type": "classic", "x-message-ttl": 0})
        yield Bind(lane, nobody)
        yield Bind(lane, self._exchange_name, to_exchange=True)
        yield _waiting_room(lane, 1, lane)
        yield _matching(due, lane, _DESTINATION, lane)

    def _default_routing_key(self) -> str | None:
        """None leaves it to the message's name."""
        if (given := self._exchange.default_publish_routing_key) is not None:
            return given
        unbound = [name for name, queue in self.queues.items() if not queue.binding_keys]
        if self._peer == "symfony":
            return "" if unbound or self._exchange.type != "topic" else None
        is_by_name = self._exchange.type == "direct" and self._first_queue in unbound
        return self._first_queue if is_by_name else None

    def _routing_key(self, packet: Packet) -> str:
        choices = (packet.routing_key, self._default_key, packet.subject)
        key = next(str(choice) for choice in choices if choice is not None)
        if len(key.encode()) > _LONGEST_KEY:
            raise MessageRejected(f"A routing key takes at most {_LONGEST_KEY} bytes.")
        return key

    def _binding_keys(self, name: str, binding: Binding) -> list[str]:
        usual = {} if self._peer == "symfony" else {"direct": name, "topic": "#"}
        return binding.binding_keys or [usual.get(self._exchange.type, "")]

    def _queue_arguments(self, name: str, queue: QueueOptions) -> dict[str, Any]:
        kind = queue.arguments.get("x-queue-type", self._options.queue_type)
        if self._peer:  # Its own declaration fails if ours has any argument more.
            return ({"x-queue-type": kind} if kind else {}) | queue.arguments
        kind = kind or "quorum"
        arguments: dict[str, Any] = {
            "x-queue-type": kind,
            "x-dead-letter-exchange": dead_letter_queue(name),
        }
        if kind == "quorum":
            arguments |= _KEEPS_ALL | _SAFE_DEAD_LETTERING
        else:
            arguments["x-overflow"] = "reject-publish"
        return arguments | queue.arguments


def _takes(binding: Binding, headers: Headers) -> bool:
    mode = binding.binding_arguments.get("x-match", "all")
    found = [
        name in headers and value in (None, headers[name])
        for name, value in binding.binding_arguments.items()
        if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
    ]
    return any(found) if mode.startswith("any") else all(found)


def _queue_names(config: TransportConfig, options: AmqpOptions) -> list[str]:
    if options.queues is None and config.serializer == "symfony":
        return [split_path(config)[1] or _SYMFONY_NAME]
    if options.queues is None and config.serializer == "celery":
        return ["celery"]
    return config.queue_names(options)


def _exchange(
    config: TransportConfig, options: AmqpOptions, queues: dict[str, QueueOptions]
) -> tuple[str, ExchangeOptions]:
    """An empty name is the broker's default exchange, which reaches a queue by its name."""
    in_dsn = split_path(config)[1]
    if config.serializer == "symfony":
        exchange = options.exchange or ExchangeOptions()
        return (in_dsn or _SYMFONY_NAME) if exchange.name is None else exchange.name, exchange
    if options.exchange is None:
        # Symfony's usual DSN ends in /messages. As a fanout it would mix all transports' queues.
        return in_dsn or "", ExchangeOptions(type="direct" if queues else "fanout")
    name = options.exchange.name
    if name is None:
        name = in_dsn or f"{config.app_name}.{config.name}"
    return name, options.exchange


def _rung_header(milliseconds: int) -> str:
    return f"{LADDER_HEADER_PREFIX}{milliseconds}"


def _matching(exchange: str, queue: str, header: str, value: str) -> Bind:
    return Bind(exchange, queue, arguments={"x-match": "all", header: value})


def _waiting_room(name: str, milliseconds: int, then: str, routing_key: str | None = None) -> Queue:
    arguments = {**_KEEPS_ALL, **_SAFE_DEAD_LETTERING}
    arguments |= {"x-message-ttl": milliseconds, "x-dead-letter-exchange": then}
    if routing_key is not None:
        arguments["x-dead-letter-routing-key"] = routing_key
    return Queue(name, arguments)
