"""`in-memory://` as a store: inside one bus, for tests."""

import threading
from collections.abc import Sequence
from heapq import nlargest
from math import inf

from messenger import clock
from messenger.store import Change
from messenger.transport import TransportConfig
from messenger_transports.stores.common import add


class MemoryStore:
    def __init__(self, config: TransportConfig) -> None:
        self._entries: dict[str, tuple[bytes, float]] = {}
        self._lock = threading.Lock()
        self._tidy_at_size = 1000

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._lock:
            return [self._read(key) for key in keys]

    def put(self, key: str, value: bytes, ttl: float | None) -> None:
        with self._lock:
            self._write(key, value, ttl)

    def take(self, key: str) -> bytes | None:
        with self._lock:
            value = self._read(key)
            self._entries.pop(key, None)
            return value

    def increment(self, key: str, by: int, ttl: float | None) -> int:
        with self._lock:
            old = self._read(key)
            number = add(old, by)
            if old is None:
                self._write(key, b"%d" % number, ttl)
            else:
                self._entries[key] = (b"%d" % number, self._entries[key][1])
            return number

    def commit(self, changes: Sequence[Change]) -> bool:
        with self._lock:
            if any(self._read(change.key) != change.expected for change in changes):
                return False
            for key, _, value, ttl in changes:
                if value is None:
                    self._entries.pop(key, None)
                else:
                    self._write(key, value, ttl)
            return True

    def scan(self, folder: str, limit: int) -> dict[str, bytes]:
        with self._lock:
            self._tidy()
            keys = nlargest(limit, (key for key in self._entries if key.startswith(folder)))
            return {key: self._entries[key][0] for key in keys}

    def now(self) -> float:
        return clock.now()

    def setup(self) -> None:
        """It needs nothing."""

    def close(self) -> None:
        """The entries stay for as long as the bus does."""

    def _read(self, key: str) -> bytes | None:
        entry = self._entries.get(key)
        return entry[0] if entry and entry[1] > clock.now() else None

    def _write(self, key: str, value: bytes, ttl: float | None) -> None:
        self._entries[key] = (value, inf if ttl is None else clock.now() + ttl)
        if len(self._entries) > self._tidy_at_size:
            self._tidy()

    def _tidy(self) -> None:
        now = clock.now()
        self._entries = {key: entry for key, entry in self._entries.items() if entry[1] > now}
        self._tidy_at_size = 2 * len(self._entries) + 1000
