"""The store as the rest of the core uses it: from any thread, loop or forked child."""

import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from itertools import count
from math import inf
from time import monotonic, sleep
from typing import TypeVar
from weakref import WeakSet

from messenger import clock
from messenger.errors import ConfigurationError, StoreError
from messenger.loops import inherited
from messenger.store import MAX_KEY_BYTES, Change, Store

T = TypeVar("T")

Renewal = Callable[[], object]

_CALIBRATE_EVERY = 10.0
_STRIPES = 64

_storages: WeakSet["Storage"] = WeakSet()


def key_for(kind: str, text: str) -> str:
    """Any text makes a key: one that is too long goes by its digest."""
    if not isinstance(text, str):
        raise TypeError(f"A key is text, not {type(text).__name__}.")
    if len(encoded := text.encode(errors="surrogatepass")) < MAX_KEY_BYTES - len(kind):
        return f"{kind}:{text}"
    return f"{kind}#{blake2b(encoded, digest_size=20).hexdigest()}"


class Storage:
    def __init__(self, build: Callable[[], Store] | None, lease: float, lack: str = "") -> None:
        """With no `build`, `lack` says why there is no store."""
        self.is_set = build is not None
        self.lease = lease
        """How long what a process holds outlives that process."""
        self._build = build
        self._lack = lack
        self._start_afresh()
        _storages.add(self)

    def _start_afresh(self) -> None:
        self._store: Store | None = None
        self._stripes = [threading.Lock() for _ in range(_STRIPES)]
        self._offset, self._calibrated = 0.0, -inf
        self._renewals: dict[Renewal, tuple[float, float]] = {}
        self._renewer_wakes: float | None = None
        self._changed = threading.Condition()

    @property
    def store(self) -> Store:
        if self._store is None:
            return self.require("This")
        return self._store

    def require(self, feature: str) -> Store:
        if self._build is None:
            raise ConfigurationError(
                f"{feature} needs a store that all processes share, and {self._lack}. "
                "Set `store:` to a redis://, postgresql://, mysql:// or sqlite:/// DSN."
            )
        with self._changed:
            self._store = self._store or self._build()
        return self._store

    @contextmanager
    def replaced_by(self, store: Store) -> Iterator[None]:
        """For a test. The real store keeps its connections meanwhile."""
        real, renewals = (self._build, self._store), set(self._renewals)
        self._build, self._store, self._calibrated = lambda: store, store, -inf
        try:
            yield
        finally:
            for renewal in set(self._renewals) - renewals:
                self.drop(renewal)
            (self._build, self._store), self._calibrated = real, -inf

    def now(self) -> float:
        """The store's clock, which is the same for all workers."""
        if monotonic() - self._calibrated > _CALIBRATE_EVERY:
            samples = [(clock.ticks(), self.store.now(), clock.ticks()) for _ in range(3)]
            before, theirs, after = min(samples, key=lambda sample: sample[2] - sample[0])
            self._offset, self._calibrated = theirs - (before + after) / 2, monotonic()
        return clock.ticks() + self._offset

    def transact(self, key: str, attempt: Callable[[], tuple[list[Change], T]]) -> T:
        """Read and decide in `attempt`, again and again until its changes to `key` commit."""
        with self._stripes[hash(key) % _STRIPES]:  # Only other processes are left to race.
            for conflicts in count():
                changes, result = attempt()
                if not changes or self.store.commit(changes):
                    break
                sleep(random.uniform(0, 0.0005 * 2 ** min(conflicts, 5)))
        return result

    def keep(self, renewal: Renewal, lifetime: float) -> None:
        """Call it well within each `lifetime`, whatever the handlers do, until `drop`."""
        due = monotonic() + lifetime / 3
        with self._changed:
            self._renewals[renewal] = (due, lifetime / 3)
            if self._renewer_wakes is None:
                threading.Thread(target=self._renew, name="messenger-renewer", daemon=True).start()
            elif due >= self._renewer_wakes:
                return
            self._renewer_wakes = due
            self._changed.notify()

    def drop(self, renewal: Renewal) -> None:
        with self._changed:
            self._renewals.pop(renewal, None)

    def renew_now(self) -> float:
        """For whoever moves the clock. Gives how far it may move before this is needed again."""
        with self._changed:
            renewals = dict(self._renewals)
        for renewal in renewals:
            renewal()
        return min((gap for _, gap in renewals.values()), default=inf)

    def close(self) -> None:
        if self._store is not None:
            self._store.close()

    def _renew(self) -> None:
        while (renewals := self._wait_for_renewals()) is not None:
            for renewal in renewals:
                with suppress(StoreError):  # There are two more chances.
                    renewal()

    def _wait_for_renewals(self) -> list[Renewal] | None:
        with self._changed:
            assert self._renewer_wakes is not None
            self._changed.wait(self._renewer_wakes - monotonic())
            now = monotonic()
            due = {r: (now + gap, gap) for r, (at, gap) in self._renewals.items() if at <= now}
            self._renewals |= due
            self._renewer_wakes = min((at for at, _ in self._renewals.values()), default=None)
            return None if self._renewer_wakes is None else list(due)


def _after_fork() -> None:
    for storage in _storages:
        inherited.append(storage._store)
        storage._start_afresh()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
