"""How long to wait for a server's reply. A link can die without a word, and only time tells."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from messenger.transport import Packet

REPLY_TIMEOUT = 5.0
ADMIN_TIMEOUT = 10.0
"""For what a person is waiting on, such as a count, which may be slow but is not retried."""
_LONGEST_FETCH = 30.0
_SLOWEST_BYTES_A_SECOND = 500_000


def send_timeout(packets: Sequence[Packet], timeout: float) -> float:
    """For one try, so that a dead link leaves time for another."""
    size = sum([len(packet.body) for packet in packets])
    return min(timeout, REPLY_TIMEOUT + size / _SLOWEST_BYTES_A_SECOND)


class FetchTimeout:
    """Nobody knows the size of a fetch beforehand, so a slow link earns a longer wait."""

    def __init__(self) -> None:
        self._seconds = REPLY_TIMEOUT

    @contextmanager
    def attempt(self) -> Iterator[float]:
        started, seconds = monotonic(), self._seconds
        self._seconds = _LONGEST_FETCH  # Unless it succeeds.
        yield seconds
        self._seconds = min(max(REPLY_TIMEOUT, 3 * (monotonic() - started)), _LONGEST_FETCH)
