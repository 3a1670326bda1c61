"""Parks many messages at once, as a worker would have."""

import json
from datetime import UTC, datetime, timedelta
from itertools import islice

from messenger import headers as wire
from messenger.loops import call_io
from messenger.transport import Packet, dead_letter_queue

_FRAME = """  File "/srv/venv/lib/python3.11/site-packages/httpx/_client.py", line {line}, in _send
    response = self._send_handling_redirects(request, follow_redirects=follow_redirects)
               ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
"""
TRACEBACK = "Traceback (most recent call last):\n" + "".join(
    _FRAME.format(line=900 + line) for line in range(10)
)
_LONG_AGO = datetime.now(UTC) - timedelta(hours=1)


def failure(number, body=None, *, type="job", error="ReadTimeout: no answer", id=None):
    body = {"number": number} if body is None else body
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return number, id or f"id-{number}", type, raw, error


def park(bus, failures, *, origin="async", into=None):
    """Into the origin's dead-letter queue, or else the failure transport that is named."""
    links = bus.application.links
    queue = links[origin].queues[0]
    destination = links[into].queues[0] if into else dead_letter_queue(queue)

    def packet(number, id, type, body, error):
        why = wire.Failure(
            transport=origin,
            queue=queue,
            attempts=4,
            failed_at=_LONG_AGO + timedelta(milliseconds=10 * number),
            handlers=("shop.handlers.charge",),
            error=error,
            traceback=TRACEBACK + error,
        )
        return Packet(id, body, wire.with_failure({wire.TYPE: type}, why), destination)

    packets = (packet(*each) for each in failures)
    while some := list(islice(packets, 500)):
        assert not any(call_io(links[into or origin].send(some)))
