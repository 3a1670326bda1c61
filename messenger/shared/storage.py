"""The store as the rest of the core uses it: from any thread, loop or forked child."""

import asyncio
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
from weakref import WeakSet

from messenger import clock
from messenger.errors import ConfigurationError, StoreError
from messenger.loops import in_thread, inherited
from messenger.store import MAX_KEY_BYTES, Change, Store

Renewal = Callable[[], object]

_CALIBRATE_EVERY = 10.0
_STRIPES = 64
_LONGEST_QUEUEING = 2.0
_LONGEST_GAP = 3600.0

_storages: WeakSet[Storage] = WeakSet()


def key_for(kind: str, text: str) -> str:
    """Any text makes a key: one that is too long goes by its digest."""
    if not isinstance(text, str):
        raise TypeError(f"A key is text, not {type(text).__name__}.")
    if len(encoded := text.encode(errors="surrogatepass")) < MAX_KEY_BYTES - len(kind):
        return f"{kind}:{text}"
    return f"{kind}#{blake2b(encoded, digest_size=20).hexdigest()}"


async def take_unless_cancelled(take: Callable[[], bool], give_back: Callable[[], object]) -> bool:
    """A thread cannot be cancelled, so what it took for a caller that has gone is given back."""
    turn, is_wanted, is_taken = threading.Lock(), True, False

    def try_to_take() -> bool:
        nonlocal is_taken
        with turn:
            is_taken = is_wanted and take()
        return is_taken

    def undo() -> None:
        with turn, suppress(StoreError):
            if is_taken:
                give_back()

    try:
        return await in_thread(try_to_take)
    except asyncio.CancelledError:
        is_wanted = False
        await in_thread(undo)
        raise


class Storage:
    is_local_unasked = False
    """It is in memory, though no setting says so."""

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
        if self._store is not None:
            return self._store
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

    def transact[T](self, key: str, attempt: Callable[[], tuple[list[Change], T]]) -> T:
        """Read and decide in `attempt`, again and again until its changes to `key` commit."""
        # Our own threads take turns, which spares conflicts, but not behind a silent store.
        stripe = self._stripes[hash(key) % _STRIPES]
        has_turn = stripe.acquire(timeout=_LONGEST_QUEUEING)
        try:
            for conflicts in count():
                changes, result = attempt()
                if not changes or self.store.commit(changes):
                    break
                sleep(random.uniform(0, 0.0005 * 2 ** min(conflicts, 5)))
        finally:
            if has_turn:
                stripe.release()
        return result

    def keep(self, renewal: Renewal, lifetime: float) -> None:
        """Call it well within each `lifetime`, whatever the handlers do, until `drop`."""
        gap = min(lifetime / 3, _LONGEST_GAP)
        due = monotonic() + gap
        with self._changed:
            self._renewals[renewal] = (due, gap)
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
