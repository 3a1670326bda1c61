"""Waiting for a turn under a rate limit."""

import asyncio
from hashlib import blake2b
from typing import Any

from messenger.envelope import Envelope
from messenger.errors import ConfigurationError, suggest
from messenger.handlers.guard import Check, Guard, Run, Site
from messenger.handlers.host import Host
from messenger.handlers.signals import Release, waiting_for_store
from messenger.loops import in_thread
from messenger.middleware.keys import Key, bind_key
from messenger.pipeline import CallNext
from messenger.rate_limit import RateLimit
from messenger.stamps import TurnsStamp

# A message that waits in a worker holds up those behind it, so only short waits happen there.
_NEWCOMERS_PATIENCE = 0.02
_PATIENCE_AT_ITS_TURN = 1.5


class RateLimited(Guard):
    """Obey one of the `rate_limits`. With a `key`, each key has the whole allowance."""

    def __init__(self, name: str, key: Key | None = None) -> None:
        self._name = name
        self._key = key

    def bind(self, site: Site) -> Check:
        if (limit := site.rate_limits.get(self._name)) is None:
            raise ConfigurationError(
                f"{site.handler} asks for {self._name!r}, which is not among the `rate_limits`. "
                f"{suggest(self._name, site.rate_limits)}"
            )
        site.storage.require(f"RateLimited on {site.handler}")
        key_of = bind_key(self._key or "", site)

        async def check(envelope: Envelope[Any], call_next: CallNext, run: Run) -> Envelope[Any]:
            host = run.host if run.in_worker else None
            await take_turn(limit, key_of(envelope.message), envelope, host, _NEWCOMERS_PATIENCE)
            return await call_next(envelope)

        return check


async def take_turn(
    limit: RateLimit, part: str, envelope: Envelope[Any], host: Host | None, patience: float
) -> None:
    """Return once it is counted. With a `host`, a long wait is spent in the broker."""
    key = limit.key(part)
    label = blake2b(key.encode(errors="surrogatepass"), digest_size=4).hexdigest()
    turn = stamp.turns.get(label) if (stamp := envelope.last(TurnsStamp)) else None

    with waiting_for_store(host is not None):
        while True:
            verdict = await in_thread(limit.ask, key, turn)
            if not verdict.wait:
                break
            longest = max(patience, _PATIENCE_AT_ITS_TURN if verdict.turn == turn else 0)
            turn = verdict.turn
            if host is None:
                await asyncio.sleep(verdict.wait)
            elif verdict.wait > longest or not await host.wait(verdict.wait):
                release = Release(verdict.wait)
                release.turns = {label: turn}
                raise release
        if limit.is_stale(verdict):
            await in_thread(limit.postpone, key, verdict)
