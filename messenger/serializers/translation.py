"""Putting one packet into another program's form, and one delivery into ours.

A delivery keeps the bytes that it came with, and gains a header that says which of its headers we
changed. So a retry or replay, even by way of a failure transport, goes back just as it came.
"""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial

from messenger import headers as wire
from messenger.codec import ForeignBody
from messenger.errors import InvalidMessage, MessageRejected, UndecodableMessage, describe
from messenger.serializers import RawMessage, Serializer
from messenger.serializers.peer import Peer
from messenger.transport import Delivery, Headers, Packet, load_headers

ORIGINAL = "x-messenger-original"


class Translation:
    def __init__(self, serializer: Serializer | None, default_type: str | None) -> None:
        self._serializer = serializer
        self._peer = serializer if isinstance(serializer, Peer) else None
        self._default_type = default_type

    def outgoing(self, packet: Packet) -> Packet:
        if wire.FAILURE in packet.headers:  # Parked, it is for `failed show` to read.
            return packet
        if ORIGINAL in packet.headers:
            return replace(packet, headers=self._going_back(packet.headers))
        if self._serializer is None or wire.TYPE not in packet.headers:
            return packet
        try:
            message = RawMessage(packet.body, dict(packet.headers), packet.id)
            encoded = _checked(self._serializer.encode(message))
        except InvalidMessage as error:
            raise MessageRejected(f"{str(error).rstrip('.')}.") from None
        except Exception as error:
            raise MessageRejected(f"The serializer raised {describe(error)}") from error
        state = {name: text for name, text in packet.headers.items() if name == wire.STATE}
        return replace(packet, body=encoded.body, headers=encoded.headers | state)

    def incoming(self, delivery: Delivery) -> None:
        """In place, since the backend knows the delivery by its identity."""
        arrived = _as_it_came(delivery.headers)
        headers = dict(arrived)
        try:
            if self._serializer:
                message = RawMessage(bytes(delivery.body), dict(arrived), delivery.id)
                decoded = _checked(self._serializer.decode(message))
                headers |= decoded.headers
                delivery.id = decoded.id or delivery.id
                fields = partial(self._fields, RawMessage(decoded.body, headers))
                delivery.body = ForeignBody(delivery.body, fields)
        except UndecodableMessage as error:
            delivery.problem = str(error)
        except Exception as error:
            delivery.problem = f"The serializer raised {describe(error)}"
        if self._default_type:
            headers.setdefault(wire.TYPE, self._default_type)
        changed = (name for name in headers if headers[name] != arrived.get(name))
        before = {name: arrived.get(name) for name in changed if name != wire.STATE}
        delivery.headers = {**headers, ORIGINAL: json.dumps(before)}

    def parked(self, delivery: Delivery) -> None:
        """What a worker parked is translated already; what the broker did is not."""
        if ORIGINAL not in delivery.headers:
            self.incoming(delivery)

    def _fields(self, decoded: RawMessage, message_class: type) -> bytes:
        return self._peer.fields(decoded, message_class) if self._peer else decoded.body

    def _going_back(self, headers: Headers) -> Headers:
        headers = _as_it_came(headers)
        if self._peer:
            with suppress(UndecodableMessage):
                return self._peer.with_retries(headers, wire.read_state(headers).attempt - 1)
        return headers


def _as_it_came(headers: Headers) -> Headers:
    if ORIGINAL not in headers:
        return headers
    before = {**load_headers(headers[ORIGINAL]), ORIGINAL: None}
    kept = {name: value for name, value in headers.items() if name not in before}
    return kept | {name: value for name, value in before.items() if value is not None}


def _checked(message: RawMessage) -> RawMessage:
    match message:
        case RawMessage(bytes(), dict(), str() | None):
            json.dumps(message.headers)  # What a broker cannot store would fail the whole batch.
            return message
    raise TypeError("it must return RawMessage(body: bytes, headers: dict, id: str | None)")
