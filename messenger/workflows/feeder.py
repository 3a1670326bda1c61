"""Putting members into a batch: counted first and sent after, so that it cannot finish early."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from messenger.errors import MessengerError, describe, is_passing
from messenger.loops import in_thread
from messenger.plans import BatchPlan, Plan, Sequel
from messenger.shared.storage import Renewal, Storage
from messenger.workflows.ledger import Aftermath, Ledger
from messenger.workflows.record import PROCEED, STOP, Feed, Record, Sheet

_FIRST_FEED = "first"
_AT_ONCE = 1000
# A sender that will be run again has this long to come back and finish.
_PATIENCE_FOR_A_REPEAT = 3600.0

More = AsyncIterator[list[Plan]] | None
"""The members that are still to be planned, a few at a time."""


@dataclass(frozen=True)
class Feeder:
    ledger: Ledger
    batch: str
    repeats: bool
    """Whether it will be run again if it does not return."""
    launch: Callable[[list[tuple[Plan, Sequel]]], Awaitable[None]]
    pay: Callable[[Sheet | None], Awaitable[None]]

    async def open(self, plan: BatchPlan, sequel: Sequel, more: More) -> Record | None:
        """If the batch has been opened and filled before, give it and do nothing."""
        self.ledger.storage.require("A batch")
        now = await in_thread(self.ledger.storage.now)
        places = Feed(start=0, end=len(plan.members), deadline=now + self._patience)
        record = Record(
            v=1,
            id=plan.id,
            name=plan.name,
            allow_failures=plan.allow_failures,
            parent=sequel.place,
            callbacks=[*plan.callbacks, *((PROCEED, STOP) if sequel.waits else ())],
            total=places.end,
            created_at=now,
            feeds={_FIRST_FEED: places},
        )
        if not await in_thread(self.ledger.create, record, Aftermath(plan.callbacks, sequel)):
            found = await in_thread(self.ledger.find, plan.id) or record
            if not (self.repeats and _FIRST_FEED in found.feeds and found.total >= places.end):
                return found
        await self._feed(_FIRST_FEED, places, plan.members, more)
        return None

    async def add(self, name: str, members: list[Plan], more: More, by_member: int | None) -> None:
        """An addition of the same `name` is made once."""
        asked = (self.batch, name, len(members), self._patience, by_member)
        if places := await in_thread(self.ledger.open_feed, *asked):
            await self._feed(name, places, members, more)

    async def _feed(self, name: str, places: Feed, members: list[Plan], more: More) -> None:
        ledger, batch, patience = self.ledger, self.batch, self._patience
        all_sent = False
        try:
            with keeping(ledger.storage, partial(ledger.renew_feed, batch, name, patience)):
                await self._send(places, members)
                # There are fewer places than members once the batch is cancelled.
                while more is not None and places.end - places.start == len(members):
                    all_sent = True
                    if (chunk := await anext(more, None)) is None:
                        break
                    members, all_sent = chunk, False
                    places = await in_thread(ledger.advance_feed, batch, name, len(chunk), patience)
                    await self._send(places, members)
        except BaseException as error:
            is_refusal = isinstance(error, MessengerError) and not is_passing(error)
            if not self.repeats or (is_refusal and places.by_member is None):
                await self._abandon(name, error, all_sent)
            raise
        may_come_again = self.repeats and name != _FIRST_FEED
        close = partial(ledger.close_feed, batch, name, may_come_again=may_come_again)
        await self.pay(await in_thread(close))

    async def _send(self, places: Feed, members: list[Plan]) -> None:
        for start in range(0, places.end - places.start, _AT_ONCE):
            numbered = enumerate(members[start : start + _AT_ONCE], places.start + start)
            await self.launch([(plan, Sequel((), self.batch, place)) for place, plan in numbered])

    async def _abandon(self, name: str, error: BaseException, all_sent: bool) -> None:
        error.add_note(f"The batch {self.batch} is cancelled, as not all its members were sent.")
        reason = f"Its producer raised {describe(error)}"
        with suppress(MessengerError):  # Then a worker will see that the feed has gone quiet.
            abandon = self.ledger.abandon_feed
            await self.pay(await in_thread(abandon, self.batch, name, reason, all_sent))

    @property
    def _patience(self) -> float:
        return max(self.ledger.storage.lease, self.repeats * _PATIENCE_FOR_A_REPEAT)


@contextmanager
def keeping(storage: Storage, renewal: Renewal) -> Iterator[None]:
    storage.keep(renewal, storage.lease)
    try:
        yield
    finally:
        storage.drop(renewal)
