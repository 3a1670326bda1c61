"""The port behind locks, limits, batches and the cache: keys and values that all workers share.

Calls block, and may come from many threads at once. Each is atomic, and one round trip where the
server allows. Within a few seconds it returns or raises `StoreUnavailable`, after which a write may
or may not have happened. An entry whose `ttl` has passed is absent, and is cleaned up in time.

A key is any text of up to `MAX_KEY_BYTES`, compared exactly. One that starts with `{shelf}` may be
read or committed together with others of that shelf; any other goes alone. One that starts with
`{shelf}/folder/` is listed by `scan`, and is written only by `commit`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

MAX_KEY_BYTES = 512

_FOLDER = re.compile(r"\{\w+\}/\w+/")


def folder_of(key: str) -> str | None:
    return match[0] if (match := _FOLDER.match(key)) else None


class Change(NamedTuple):
    key: str
    expected: bytes | None
    """What it must hold now. None: it must be absent."""
    value: bytes | None
    """None deletes it."""
    ttl: float | None = None
    """Seconds from now. None: for ever."""


class Store(Protocol):
    """Built from a `TransportConfig`, with no I/O. Each application's keys are its own."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """As they all were at one moment."""

    def put(self, key: str, value: bytes, ttl: float | None) -> None: ...

    def take(self, key: str) -> bytes | None:
        """Delete it, and give what it held."""

    def increment(self, key: str, by: int, ttl: float | None) -> int:
        """Add to a 64-bit number in decimal digits, or raise `ValueError` if it would not be one.

        An absent one starts at 0 and gets the `ttl`; one that is there keeps its own.
        """

    def commit(self, changes: Sequence[Change]) -> bool:
        """Make all the changes if every key holds what is expected. Otherwise make none."""

    def scan(self, folder: str, limit: int) -> dict[str, bytes]:
        """The folder's `limit` greatest keys, greatest first, with their values."""

    def now(self) -> float:
        """The server's clock, in seconds since the epoch."""

    def setup(self) -> None:
        """Create what it needs, even under `auto_setup: false`. Safe to repeat."""

    def close(self) -> None:
        """Disconnect. A later call connects again."""
