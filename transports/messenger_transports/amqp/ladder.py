"""The arithmetic of delays: which fixed waits add up to a given one.

RabbitMQ expires messages only at the head of a queue, so a queue that holds one TTL keeps time and
a queue of mixed TTLs does not. A delay therefore passes down a ladder of queues, stopping at some.
Each stop costs the broker two writes. With rungs at 1, 2, 4 and 7 times each power of ten, any
decimal digit takes two stops at most, and the round numbers that people choose take one or two.
"""

from bisect import bisect_left
from functools import cache
from itertools import combinations
from math import ceil

RUNGS = tuple(digit * 10**power for power in range(1, 10) for digit in (1, 2, 4, 7))
"""In milliseconds, from 10 ms to 81 days."""

MAX_DELAY = 100 * 86400.0
_ALWAYS_ALLOWED_MS = 20


def stops(delay: float, leeway: float) -> tuple[int, ...]:
    """The rungs to wait at, longest first. Never shorter than `delay`, and few if leeway allows."""
    wanted = ceil(round(delay * 1000, 3) / RUNGS[0]) * RUNGS[0]
    longest = delay * 1000 + max(leeway * 1000, _ALWAYS_ALLOWED_MS)
    for count in (2, 3):
        totals = _totals(count)
        index = bisect_left(totals, wanted)
        if index < len(totals) and totals[index] <= longest:
            return _exactly(totals[index])
    return _exactly(wanted)


def _exactly(total: int) -> tuple[int, ...]:
    chosen = []
    for rung in reversed(RUNGS):
        if rung <= total:
            chosen.append(rung)
            total -= rung
    return tuple(chosen)


@cache
def _totals(most_stops: int) -> list[int]:
    counts = range(1, most_stops + 1)
    totals = {sum(rungs) for count in counts for rungs in combinations(RUNGS, count)}
    return sorted(total for total in totals if len(_exactly(total)) <= most_stops)
