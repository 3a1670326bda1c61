"""Guards that keep two runs apart: at the same time, or at all."""

import asyncio
import random
from functools import partial
from typing import Any

from messenger.envelope import Envelope
from messenger.errors import ConfigurationError, HandlerOverran
from messenger.handlers.guard import Check, Guard, Run, Seconds, Site, insist, seconds_in
from messenger.handlers.signals import Discard, Release, waiting_for_store
from messenger.loops import in_thread
from messenger.message import wire_name
from messenger.middleware.keys import Key, bind_key
from messenger.pipeline import CallNext
from messenger.shared.locks import Lock

_DONE = b"done"
_INLINE_PAUSE = 0.02
_A_WEEK = 7 * 86400


class WithoutOverlapping(Guard):
    """One run at a time for each key, by default for the handler. The lock is `bus.lock(key)`.

    release_after: how long a message that finds it taken waits. Default: under a second.
    expire_after: how long the lock outlives a worker that dies. Default: one lease.
    """

    def __init__(
        self,
        key: Key | None = None,
        release_after: Seconds | None = None,
        expire_after: Seconds | None = None,
    ) -> None:
        self._key = key
        self._release_after = (
            None if release_after is None else seconds_in(release_after, "release_after")
        )
        self._expire_after = seconds_in(expire_after or 0, "expire_after") or None

    def bind(self, site: Site) -> Check:
        site.storage.require(f"WithoutOverlapping on {site.handler}")
        key_of = bind_key(self._key or (lambda _: site.handler), site)

        async def check(envelope: Envelope[Any], call_next: CallNext, run: Run) -> Envelope[Any]:
            lock = Lock(site.storage, key_of(envelope.message), self._expire_after, renew=True)
            if _has(run, lock):
                return await call_next(envelope)
            with waiting_for_store(run.in_worker):
                while not await lock.aacquire():
                    await _come_back(run, self._release_after)
            envelope = await _call_holding(lock, envelope, call_next, run)
            await _release(lock, run)
            return envelope

        return check


class Idempotent(Guard):
    """Skip a message whose key, by default its id, has succeeded here within `ttl`."""

    def __init__(self, key: Key | None = None, ttl: Seconds = _A_WEEK) -> None:
        self._key = key
        self._ttl = seconds_in(ttl, "ttl")
        if not self._ttl:
            raise ConfigurationError("With a ttl of zero, Idempotent would remember nothing.")

    def bind(self, site: Site) -> Check:
        storage = site.storage
        storage.require(f"Idempotent on {site.handler}")
        key_of = None if self._key is None else bind_key(self._key, site)

        async def end(lock: Lock, run: Run, is_done: bool) -> None:
            lock.let_expire()
            mark_done = partial(in_thread, storage.store.put, lock.key, _DONE, self._ttl)
            await insist(run.host, mark_done if is_done else lock.arelease)

        async def check(envelope: Envelope[Any], call_next: CallNext, run: Run) -> Envelope[Any]:
            # One handler may take both an order's placing and its cancelling.
            message = envelope.message
            key = f"{wire_name(type(message))} {key_of(message)}" if key_of else envelope.id
            lock = Lock(storage, f"{site.handler} {key}", kind="idempotent")
            if _has(run, lock):
                return await call_next(envelope)
            with waiting_for_store(run.in_worker):
                while not await lock.aacquire():
                    if await in_thread(storage.store.get, [lock.key]) == [_DONE]:
                        raise Discard
                    await _come_back(run, None)
            envelope = await _call_holding(lock, envelope, call_next, run)
            run.endings += (partial(end, lock, run),)
            return envelope

        return check


async def _call_holding(
    lock: Lock, envelope: Envelope[Any], call_next: CallNext, run: Run
) -> Envelope[Any]:
    """The lock is still held only if the call succeeds."""
    run.locks += (lock,)
    try:
        return await call_next(envelope)
    except HandlerOverran, asyncio.CancelledError:
        _forget(lock, run)  # Its thread may run on until the process ends.
        raise
    except BaseException:
        await _release(lock, run)
        raise


def _has(run: Run, lock: Lock) -> bool:
    """Two guards may come to one key, and a run must not wait for itself."""
    return any(held.key == lock.key for held in run.locks)


def _forget(lock: Lock, run: Run) -> None:
    lock.let_expire()
    run.locks = tuple(held for held in run.locks if held is not lock)


async def _release(lock: Lock, run: Run) -> None:
    _forget(lock, run)
    await insist(run.host, lock.arelease)


async def _come_back(run: Run, after: float | None) -> None:
    if run.in_worker:
        raise Release(random.uniform(0.2, 0.8) if after is None else after)
    await asyncio.sleep(_INLINE_PAUSE)
