"""A circuit breaker that all workers share."""

import asyncio
import random
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from messenger.envelope import Envelope
from messenger.errors import ConfigurationError, StoreUnavailable
from messenger.handlers.guard import Check, Guard, Run, Seconds, Site, insist, seconds_in
from messenger.handlers.signals import Discard, Release, waiting_for_store
from messenger.loops import in_thread
from messenger.middleware.keys import Key, bind_key
from messenger.pipeline import CallNext, is_async
from messenger.shared.storage import Storage, key_for
from messenger.store import Change

_MOST_EXCEPTIONS = 10_000


class ThrottlesExceptions(Guard):
    """After `max_exceptions` in a row within `window`, let messages wait for one `window`.

    backoff: the shortest wait before the retry of a message that raised.
    key: what shares a breaker. Default: the handler.
    when: which exceptions count, as classes or as a test. Default: all.
    """

    def __init__(
        self,
        max_exceptions: int = 10,
        window: Seconds = 600,
        backoff: Seconds = 0,
        *,
        key: Key | None = None,
        when: type[Exception] | tuple[type[Exception], ...] | Callable[[Any], bool] = Exception,
    ) -> None:
        self._most = max_exceptions
        self._window = seconds_in(window, "window")
        self._backoff = seconds_in(backoff, "backoff")
        self._key = key
        self._when = when
        if not (1 <= max_exceptions <= _MOST_EXCEPTIONS and self._window):
            raise ConfigurationError(
                f"ThrottlesExceptions takes 1 to {_MOST_EXCEPTIONS:,} exceptions, and a window."
            )
        if not (callable(when) or isinstance(when, tuple)) or is_async(when):
            raise ConfigurationError(
                "when= takes an exception class, a tuple of them, or a plain function of the error."
            )

    def bind(self, site: Site) -> Check:
        storage = site.storage
        storage.require(f"ThrottlesExceptions on {site.handler}")
        key_of = bind_key(self._key or (lambda _: site.handler), site)

        async def check(envelope: Envelope[Any], call_next: CallNext, run: Run) -> Envelope[Any]:
            key = key_for("breaker", key_of(envelope.message))
            with waiting_for_store(run.in_worker):
                held = await self._wait_until_closed(storage, key, run)
            try:
                envelope = await call_next(envelope)
            except Discard, Release, StoreUnavailable:
                raise
            except Exception as error:
                if self._counts(error):
                    run.least_wait = self._backoff
                    count = partial(self._count, storage, key)
                    await insist(run.host, partial(in_thread, storage.transact, key, count))
                raise
            if held is not None:  # If more have failed since, it stays as they left it.
                clear = partial(in_thread, storage.store.commit, [Change(key, held, None)])
                await insist(run.host, clear)
            return envelope

        return check

    async def _wait_until_closed(self, storage: Storage, key: str, run: Run) -> bytes | None:
        while True:
            held, open_for = await in_thread(_look, storage, key)
            if open_for <= 0:
                return held
            # Not all at one instant, or all would fail before it opened again.
            wait = open_for + random.uniform(0, min(self._window / 10, 5))
            if run.in_worker:
                raise Release(wait)
            await asyncio.sleep(wait)

    def _counts(self, error: Exception) -> bool:
        when = self._when
        return isinstance(error, when) if isinstance(when, type | tuple) else when(error)

    def _count(self, storage: Storage, key: str) -> tuple[list[Change], None]:
        held, open_for = _look(storage, key)
        if open_for > 0:
            return [], None
        now = storage.now()
        times = [t for t in (from_json(held)["times"] if held else ()) if t > now - self._window]
        opens = len(times) + 1 >= self._most
        state = {
            "v": 1,
            "times": [] if opens else [*times, now],
            "until": opens * (now + self._window),
        }
        return [Change(key, held, to_json(state), self._window)], None


def _look(storage: Storage, key: str) -> tuple[bytes | None, float]:
    """The breaker's state, and for how much longer it is open."""
    [held] = storage.store.get([key])
    return held, from_json(held)["until"] - storage.now() if held else 0
