"""Waiting for a turn under a rate limit."""

import asyncio
from collections.abc import Sequence
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any

from messenger import clock
from messenger.envelope import Envelope
from messenger.errors import ConfigurationError, suggest
from messenger.handlers.guard import Check, Guard, Run, Site
from messenger.handlers.host import Host
from messenger.handlers.signals import Release, waiting_for_store
from messenger.loops import in_thread
from messenger.middleware.keys import Key, bind_key
from messenger.pipeline import CallNext
from messenger.shared.rate_limit import RateLimit, Verdict
from messenger.stamps import TurnsStamp

# A message that waits in a worker holds up those behind it, so only short waits happen there.
_NEWCOMERS_PATIENCE = 0.02
_PATIENCE_AT_ITS_TURN = 1.5

_from_transport: ContextVar[dict[str, _Ticket]] = ContextVar("messenger.tickets")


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
            ticket, outer = _Ticket(limit, key_of(envelope.message), envelope), run.tickets
            # Counted twice under one limit, a message could wait for itself for ever.
            if run.in_worker:
                ticket = _from_transport.get({}).pop(ticket.label, ticket)
            if all(each.label != ticket.label for each in outer):
                run.tickets = (*outer, ticket)
            try:
                await _redeem(run.tickets, run.host if run.in_worker else None, _NEWCOMERS_PATIENCE)
                return await call_next(envelope)
            finally:
                run.tickets = outer

        return check


class _Ticket:
    """One message's dealings with one limit."""

    def __init__(self, limit: RateLimit, part: str, envelope: Envelope[Any]) -> None:
        self._limit = limit
        self._key = limit.key(part)
        self.label = blake2b(self._key.encode(errors="surrogatepass"), digest_size=4).hexdigest()
        self.turn = stamp.turns.get(self.label) if (stamp := envelope.last(TurnsStamp)) else None
        self._granted: Verdict | None = None
        self._good_for = limit.margin / 2

    @property
    def is_good(self) -> bool:
        """It is counted, and so lately that the count is true of a start now."""
        return self._granted is not None and clock.ticks() - self._granted.ticks < self._good_for

    async def ask(self) -> float:
        """How long to wait before asking again."""
        verdict = await in_thread(self._limit.ask, self._key, self.turn, self._granted)
        # A store that is always slower than the margin must not be asked for ever.
        self._good_for = 2 * self._good_for if self._granted else self._limit.margin / 2
        self._granted, self.turn = None if verdict.wait else verdict, verdict.turn
        return verdict.wait

    async def refund(self) -> None:
        if granted := self._granted:
            self._granted = None
            await in_thread(self._limit.refund, self._key, granted)


async def take_turn(
    limit: RateLimit, part: str, envelope: Envelope[Any], host: Host | None, patience: float
) -> None:
    ticket = _Ticket(limit, part, envelope)
    await _redeem([ticket], host, patience)
    _from_transport.set({ticket.label: ticket})


async def _redeem(tickets: Sequence[_Ticket], host: Host | None, patience: float) -> None:
    """Return once all the limits count it. With a `host`, a long wait is spent in the broker."""
    with waiting_for_store(host is not None):
        while ticket := next((each for each in tickets if not each.is_good), None):
            promised = ticket.turn
            if not (wait := await ticket.ask()):
                continue
            for each in tickets:
                await each.refund()
            longest = max(patience, _PATIENCE_AT_ITS_TURN if ticket.turn == promised else 0)
            if host is None:
                await asyncio.sleep(wait)
            elif wait > longest or not await host.wait(wait):
                release = Release(wait)
                release.turns = {each.label: each.turn for each in tickets if each.turn is not None}
                raise release
