"""What a stream's entry holds."""

from typing import Any

from messenger.transport import Delivery
from messenger_transports import stored_headers
from messenger_transports.redis.options import Stream


def read_entry(stream: Stream, entry: Any) -> Delivery:
    entry_id, flat, *returns = entry
    pairs = iter(flat)
    fields = dict(zip(pairs, pairs))  # noqa: B905 (a keyword doubles its cost)
    message_id = fields.get(b"id", b"").decode(errors="backslashreplace")
    # Another program's entry may have any fields. It is still handed on, to be parked.
    body = fields[b"body"] if b"body" in fields else b" ".join(flat)
    headers = stored_headers.load(fields.get(b"headers", b"{}"))
    return Delivery(message_id or None, body, headers, (stream, entry_id), *returns)
