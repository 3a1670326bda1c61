"""Locks that hold across processes."""

import logging
import random
from datetime import timedelta
from math import inf
from secrets import token_hex
from time import monotonic
from typing import Self

from messenger.errors import LockTimeout, StoreError
from messenger.loops import ASYNCIO, BLOCKING, Pace, in_thread, run_without_loop
from messenger.shared.storage import Renewal, Storage, key_for, take_unless_cancelled
from messenger.store import Change
from messenger.units import format_duration, to_seconds

logger = logging.getLogger("messenger.store")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Lock:
    """Made by `bus.lock(name)`. It is not reentrant."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        ttl: float | timedelta | None = None,
        *,
        wait: float | timedelta | None = None,
        token: str | None = None,
        renew: bool | None = None,
        kind: str = "lock",
    ) -> None:
        self.name = name
        self.token = token or token_hex(16)
        """The proof of ownership. Give it to `bus.lock` in another process to hand over."""
        self.key = key_for(kind, name)
        self._storage = storage
        self._owner = self.token.encode()
        self._was_handed_over = token is not None
        self._ttl = storage.lease if ttl is None else to_seconds(ttl)
        self._renews = ttl is None if renew is None else renew
        self._wait = inf if wait is None else to_seconds(wait)
        self._renewal: Renewal | None = None
        if not self._ttl:
            raise ValueError("A lock's ttl must be over zero. Leave it out to hold until release.")
        if storage.is_local_unasked and kind == "lock":
            storage.is_local_unasked = False
            logger.warning(
                "This bus has no server, so its locks cover only this process. Set `store:` to a "
                "server's DSN, or to in-memory:// if that is what you want."
            )

    def acquire(self, wait: float | timedelta | bool = False) -> bool:
        """True if it is now ours. `wait` is how long to keep trying; True is for ever."""
        return run_without_loop(self.acquire_at(BLOCKING, wait))

    async def aacquire(self, wait: float | timedelta | bool = False) -> bool:
        return await self.acquire_at(ASYNCIO, wait)

    def release(self) -> bool:
        """False if it was not ours, and then it stays as it is."""
        self.let_expire()
        return self._storage.store.commit([Change(self.key, self._owner, None)])

    async def arelease(self) -> bool:
        self.let_expire()
        return await in_thread(self.release)

    def refresh(self) -> bool:
        """Start its lifetime again. False if it is not ours."""
        return self._storage.store.commit([Change(self.key, self._owner, self._owner, self._ttl)])

    async def arefresh(self) -> bool:
        return await in_thread(self.refresh)

    def is_locked(self) -> bool:
        """By anyone."""
        return self._storage.store.get([self.key]) != [None]

    async def ais_locked(self) -> bool:
        return await in_thread(self.is_locked)

    def let_expire(self) -> None:
        """Renew it no more."""
        renewal, self._renewal = self._renewal, None
        if renewal:
            self._storage.drop(renewal)

    def __enter__(self) -> Self:
        return self._entered(self.acquire(self._wait == inf or self._wait))

    def __exit__(self, *_: object) -> None:
        try:
            self.release()
        except StoreError as error:  # The work is done, and must not look as if it had failed.
            logger.warning("The lock %r is left to expire. %s", self.name, error)

    async def __aenter__(self) -> Self:
        return self._entered(await self.aacquire(self._wait == inf or self._wait))

    async def __aexit__(self, *_: object) -> None:
        self.let_expire()
        await in_thread(self.__exit__)

    def __repr__(self) -> str:
        return f"<Lock {self.name!r}>"

    async def acquire_at(self, pace: Pace, wait: float | timedelta | bool) -> bool:
        deadline = monotonic() + (inf if wait is True else to_seconds(wait or 0))
        pause = _FIRST_PAUSE
        while not (
            self._try()
            if pace is BLOCKING
            else await take_unless_cancelled(self._try, self.release)
        ):
            if (left := deadline - monotonic()) <= 0:
                return False
            await pace.sleep(min(random.uniform(pause / 2, pause), left))
            pause = min(2 * pause, _LONGEST_PAUSE)
        if self._renews:
            self._keep()
        return True

    def _try(self) -> bool:
        if self._storage.store.commit([Change(self.key, None, self._owner, self._ttl)]):
            return True
        return self._was_handed_over and self.refresh()

    def _keep(self) -> None:
        def renew() -> None:
            if not self.refresh() and self._renewal is renew:
                logger.warning("The lock %r is no longer this process's.", self.name)
                self.let_expire()

        self.let_expire()
        self._renewal = renew
        self._storage.keep(renew, self._ttl)

    def _entered(self, is_ours: bool) -> Self:
        if not is_ours:
            waited = format_duration(self._wait)
            raise LockTimeout(f"The lock {self.name!r} was still taken after {waited}.")
        return self
