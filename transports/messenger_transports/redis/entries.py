"""What a stream's entry holds, in our form and in Symfony's."""

import json
import re
from collections.abc import Iterable
from itertools import count
from math import ceil
from secrets import token_hex
from struct import Struct
from typing import Any

from pydantic_core import from_json

from messenger.transport import Delivery, Headers, Packet
from messenger_transports import stored_headers
from messenger_transports.redis.options import Stream

_FRAME = Struct(">dIII")
_ROUTING_KEY = "x-messenger-routing-key"
# Symfony's entry has no place for one, and it keeps only the headers when a delay ends.
_ID = "x-messenger-id"
_PHP_STRING = re.compile(rb's:\d+:"(.*)";', re.DOTALL)


class _Entry(Delivery):
    __slots__ = ()

    def ready_at(self) -> float:
        return int(self.receipt[1].partition(b"-")[0]) / 1000


def read_entry(stream: Stream, entry: Any) -> Delivery:
    entry_id, flat, *returns = entry
    pairs = iter(flat)
    fields = dict(zip(pairs, pairs))  # noqa: B905 (a keyword doubles its cost)
    message_id = fields.get(b"id", b"").decode(errors="backslashreplace")
    if stream.is_symfonys and (found := _from_symfony(fields.get(b"message", b""))):
        body, headers = found
        message_id = str(headers.pop(_ID, None) or f"{stream.key}-{entry_id.decode()}")
    else:
        # Another program's entry may have any fields. It is still handed on, to be parked.
        body = fields[b"body"] if b"body" in fields else b" ".join(flat)
        headers = stored_headers.load(fields.get(b"headers", b"{}"))
        if b"type" in fields:
            headers.setdefault("type", fields[b"type"].decode(errors="backslashreplace"))
    return _Entry(message_id or None, body, headers, (stream, entry_id), *returns)


def routing_key_of(delivery: Delivery) -> str | None:
    key = delivery.headers.get(_ROUTING_KEY, delivery.headers.get("type"))
    return key if isinstance(key, str) else None


def routing_key_for(packet: Packet) -> str:
    return packet.subject if packet.routing_key is None else packet.routing_key


class Packer:
    """Writes packets as the script `SEND` reads them."""

    def __init__(self) -> None:
        self._sender, self._sent = token_hex(10), count()

    def pack(self, stream: Stream, packets: Iterable[Packet]) -> bytes:
        parts: list[bytes] = []
        for packet in packets:
            # The token keeps equal messages apart, and equal times in order.
            token = f"{self._sender}{next(self._sent):012x}" if packet.delay else ""
            headers = packet.headers
            if stream.is_shared and (key := routing_key_for(packet)) != headers.get("type"):
                headers = {**headers, _ROUTING_KEY: key}
            if stream.is_symfonys:
                pieces = b"", b"", _for_symfony(packet, headers, token)
            else:
                head = token + json.dumps(packet.id) if token else packet.id
                pieces = head.encode(), stored_headers.dump(headers), packet.body
            parts += (_FRAME.pack(ceil(packet.delay * 1000), *map(len, pieces)), *pieces)
        return b"".join(parts)


def _for_symfony(packet: Packet, headers: Headers, token: str) -> bytes:
    message: dict[str, Any] = {"uniqid": token} if token else {}
    message["body"] = packet.body.decode(errors="replace")
    message["headers"] = {**headers, "Content-Type": "application/json", _ID: packet.id}
    return json.dumps(message).encode()


def _from_symfony(field: bytes) -> tuple[bytes, Headers] | None:
    """phpredis passes the JSON through PHP's `serialize`, unless it is told not to."""
    wrapped = _PHP_STRING.fullmatch(field)
    try:
        message = from_json(wrapped[1] if wrapped else field)
    except ValueError:
        return None
    match message:
        case {"body": str(body), "headers": dict(headers)}:
            return body.encode(), headers
        case {"body": str(body)}:
            return body.encode(), {}
    return None
