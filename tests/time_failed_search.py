"""Times `bus.failed` on 50,000 parked messages: `python tests/time_failed_search.py DSN...`."""

import sys
from secrets import token_hex
from time import monotonic

from messenger import Bus
from support.parking import failure, park


def seconds(call, *ids, **options):
    started = monotonic()
    call(*ids, **options)
    return f"{monotonic() - started:.2f}"


for dsn in sys.argv[1:]:
    with Bus(name=f"timing{token_hex(4)}", transports={"async": dsn}) as bus:
        try:
            park(bus, (failure(n, {"email": f"user{n}@example.com"}) for n in range(50_000)))
            timings = {
                "page": seconds(bus.failed.page),
                "id": seconds(bus.failed.page, "id-3"),
                "search": seconds(bus.failed.page, search="user7@example.com"),
                "retry 50": seconds(bus.failed.retry, *(f"id-{n}" for n in range(0, 50_000, 1000))),
            }
            print(bus.application.dsns["async"], timings)
        finally:
            bus.purge("async")
            bus.failed.remove(all=True)
