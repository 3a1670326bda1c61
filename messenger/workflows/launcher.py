"""Setting plans going, and moving on when one of their parts has ended.

Each step here can be repeated after a crash: ids are fixed in the plan, and a member counts once.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from messenger import headers as wire
from messenger.envelope import Status
from messenger.errors import MessengerError, StoreError, describe, is_passing
from messenger.handlers.handler import Handler
from messenger.handlers.host import Host
from messenger.handlers.lifecycle import Lifecycle
from messenger.loops import in_thread
from messenger.plans import BatchPlan, ChainPlan, Plan, Send, Sequel, Unique
from messenger.sender import raise_unsent
from messenger.stamps import CauseStamp, Failure
from messenger.storage import Renewal
from messenger.unique import UniqueKeys
from messenger.workflows.ledger import Aftermath, Count, Ledger
from messenger.workflows.outlets import Outlets, headers_for, packet_for
from messenger.workflows.record import PROCEED, SEAL, STOP, Feed, Mark, Record, Sheet

logger = logging.getLogger("messenger.workflows")

_FIRST_FEED = "first"
_AT_ONCE = 1000
# A sender that will be run again has this long to come back and finish.
_PATIENCE_FOR_A_REPEAT = 3600.0


class RunInline(Protocol):
    async def __call__(
        self, launcher: "Launcher", send: Send, sequel: Sequel, failure: Failure | None
    ) -> Sequel | None:
        """Handle it here and now. If it succeeded, give what is to follow."""


Defer = Callable[["Tools", "Launcher", Send, Sequel, Failure | None], bool]
"""Says whether it has taken an inline message, to launch it again later."""


@dataclass(frozen=True)
class InlineFailure:
    send: Send
    sequel: Sequel
    errors: Mapping[Handler | None, BaseException]
    skip: frozenset[str]
    """Digests of the handlers that a replay is not for."""


@dataclass(frozen=True)
class Tools:
    outlets: Outlets
    ledger: Ledger
    uniques: UniqueKeys
    lifecycle: Lifecycle
    run_inline: RunInline


class Launcher:
    """One dispatch, or what follows from one message. `repeats` says that a failure is retried."""

    def __init__(
        self, tools: Tools, host: Host, *, repeats: bool, cause: CauseStamp | None = None
    ) -> None:
        self.host = host
        self.cause = cause
        self.status = Status.HANDLED
        self.errors: list[BaseException] = []
        """Of what ran inline."""
        self.failures: list[InlineFailure] = []
        self._tools = tools
        self._ledger = tools.ledger
        self._repeats = repeats

    async def launch(self, plan: Plan, sequel: Sequel, failure: Failure | None = None) -> None:
        if following := await self._start(plan, sequel, failure):
            await self.succeed(following)

    async def succeed(self, sequel: Sequel) -> None:
        while sequel.chains:
            *outer, chain = sequel.chains
            if not chain.steps:
                await self._free(chain.unique, chain.id)
                sequel = replace(sequel, chains=tuple(outer))
                continue
            rest = replace(sequel, chains=(*outer, replace(chain, steps=chain.steps[1:])))
            if (following := await self._start(chain.steps[0], rest)) is None:
                return
            sequel = following
        await self._count(sequel, Mark.SUCCEEDED)

    async def fail(self, sequel: Sequel, failure: Failure, *, is_caught: bool = False) -> None:
        for chain in reversed(sequel.chains):
            await self._free(chain.unique, chain.id)
            if chain.catch and not is_caught:
                with _logging_refusal(f"the catch of the chain {chain.id}"):
                    await self.launch(chain.catch, Sequel(batch=sequel.batch), failure)
        await self._count(sequel, Mark.FAILED, failure)

    async def skip(self, sequel: Sequel) -> None:
        for chain in sequel.chains:
            await self._free(chain.unique, chain.id)
        await self._count(sequel, Mark.SKIPPED)

    async def open_batch(
        self, plan: BatchPlan, sequel: Sequel, more: AsyncIterator[list[Plan]] | None = None
    ) -> None:
        """Send the plan's members, and then those that `more` gives."""
        storage = self._ledger.storage
        storage.require("A batch")
        now = await in_thread(storage.now)
        is_a_part = bool(sequel.chains) or sequel.member is not None
        first = Feed(start=0, end=len(plan.members), deadline=now + self._patience)
        record = Record(
            v=1,
            id=plan.id,
            name=plan.name,
            allow_failures=plan.allow_failures,
            callbacks=[*plan.callbacks, *((PROCEED, STOP) if is_a_part else ())],
            total=first.end,
            created_at=now,
            feeds={_FIRST_FEED: first},
        )
        if not await in_thread(self._ledger.create, record, Aftermath(plan.callbacks, sequel)):
            found = await in_thread(self._ledger.find, plan.id) if self._repeats else None
            if found is None or _FIRST_FEED not in found.feeds or found.total < first.end:
                self.status = Status.DUPLICATE
                return
        await self._feed(plan.id, _FIRST_FEED, first, plan.members, more)

    async def add(
        self,
        batch: str,
        feed: str,
        members: list[Plan],
        more: AsyncIterator[list[Plan]] | None,
        by_member: int | None,
    ) -> None:
        reserve = partial(self._ledger.reserve, by_member=by_member, is_new=True)
        if places := await in_thread(reserve, batch, feed, len(members), self._patience):
            await self._feed(batch, feed, places, members, more)

    async def record(self, batch: str, count: Count) -> Sheet | None:
        return await in_thread(self._ledger.count, batch, [count])

    async def pay(self, sheet: Sheet | None) -> None:
        """Send the callbacks that a change made due. What is left unsent, a worker takes over."""
        if sheet is None or not sheet.due:
            return
        ledger, record, paid = self._ledger, sheet.record, list[str]()
        hold_claim = partial(ledger.hold_claim, record.id, sheet.due, ledger.storage.lease)
        needs_plans = sheet.due != [SEAL]
        aftermath = await in_thread(ledger.aftermath, record.id) if needs_plans else Aftermath()
        try:
            with self._keeping(hold_claim):
                for name in sheet.due:
                    with _logging_refusal(f"the {name} of the batch {record.id}"):
                        if name != SEAL or len(paid) + 1 == len(sheet.due):
                            await self._call_back(name, record, aftermath)
                            paid.append(name)
        finally:
            await in_thread(ledger.acquit, record.id, paid)

    async def _call_back(self, name: str, record: Record, aftermath: Aftermath) -> None:
        if name == PROCEED:
            await self.succeed(aftermath.sequel)
        elif name == STOP:
            cancelled = Failure(id=record.id, type="batch", error="The batch was cancelled.")
            await self.fail(aftermath.sequel, record.failure or cancelled)
        elif name in aftermath.callbacks:
            failure = (
                record.failure if record.succeeded < record.total or record.is_stopped else None
            )
            await self.launch(aftermath.callbacks[name], Sequel(batch=record.id), failure)

    async def _start(
        self, plan: Plan, sequel: Sequel, failure: Failure | None = None
    ) -> Sequel | None:
        """If it has succeeded on the spot, give what is to follow."""
        if isinstance(plan, BatchPlan):
            await self.open_batch(plan, sequel)
            return None
        uniques = self._tools.uniques
        if plan.unique and not await uniques.claim(plan.unique, plan.id, resuming=self._repeats):
            self.status = Status.DUPLICATE if self.status is Status.HANDLED else self.status
            return sequel
        try:
            if isinstance(plan, ChainPlan):
                inside = replace(sequel, chains=(*sequel.chains, _told_of(plan, failure)))
                await self.succeed(inside)
                return None
            if (sending := self._send(plan, sequel, failure)) is not None:
                await sending
                return None
        except BaseException:
            with suppress(StoreError):
                await self._free(plan.unique, plan.id)
            raise
        return await self._tools.run_inline(self, plan, sequel, failure)

    def _send(self, send: Send, sequel: Sequel, failure: Failure | None) -> Awaitable[None] | None:
        """It is under way on return. None if it has nowhere to go, and has to run inline."""
        links = self._tools.outlets.links(send)
        if not links and self.host.home is None:
            return None
        packet = packet_for(send, sequel, self.cause, failure)
        if sequel.member is not None or packet.body is not send.body:
            self._tools.outlets.check_followable(send)
        if self.host.home and not links:
            links, packet.queue = [self.host.home[0]], self.host.home[1]
        for link in links:
            link.check(packet)
        pending = [link.submit(packet) for link in links]

        async def confirmed() -> None:
            raise_unsent(send.id, links, [await future for future in pending])
            self.status = Status.SENT
            if self._tools.lifecycle.watches_sends:
                name = send.headers[wire.TYPE]
                await self._tools.lifecycle.sent(send.id, name, send.message, links, self.host)

        return confirmed()

    async def _feed(
        self,
        batch: str,
        name: str,
        places: Feed,
        members: list[Plan],
        more: AsyncIterator[list[Plan]] | None,
    ) -> None:
        ledger, patience = self._ledger, self._patience
        reserve = partial(ledger.reserve, by_member=None, is_new=False)
        try:
            with self._keeping(partial(ledger.extend, batch, name, patience)):
                # There are fewer places than members once the batch is cancelled.
                while await self._send_members(batch, places, members) == len(members):
                    if more is None or (chunk := await anext(more, None)) is None:
                        break
                    members = chunk
                    reserved = await in_thread(reserve, batch, name, len(members), patience)
                    assert reserved is not None
                    places = reserved
        except BaseException as error:
            if not (self._repeats and (is_passing(error) or places.by_member is not None)):
                await self._abandon(batch, name, error)
            raise
        await self.pay(await in_thread(ledger.close, batch, name))

    async def _abandon(self, batch: str, feed: str, error: BaseException) -> None:
        error.add_note(f"The batch {batch} is cancelled, as not all its members were sent.")
        reason = f"Its producer raised {describe(error)}"
        with suppress(MessengerError):  # Then a worker will see that the feed has gone quiet.
            await self.pay(await in_thread(self._ledger.abandon, batch, feed, reason))

    async def _send_members(self, batch: str, places: Feed, members: list[Plan]) -> int:
        numbered = list(zip(range(places.start, places.end), members, strict=False))
        for start in range(0, len(numbered), _AT_ONCE):
            pending: list[Awaitable[None]] = []
            try:
                for place, plan in numbered[start : start + _AT_ONCE]:
                    sequel = Sequel((), batch, place)
                    if self.host.home is None and not self._leaves_at_once(plan):
                        await self.launch(plan, sequel)
                    elif isinstance(plan, Send) and not plan.unique:
                        pending += filter(None, [self._send(plan, sequel, None)])
                    else:
                        pending.append(asyncio.ensure_future(self.launch(plan, sequel)))
            finally:
                await _finish_all(pending)
        return len(numbered)

    def _leaves_at_once(self, plan: Plan) -> bool:
        if isinstance(plan, ChainPlan):
            return bool(plan.steps) and self._leaves_at_once(plan.steps[0])
        return isinstance(plan, Send) and bool(self._tools.outlets.links(plan))

    async def _count(self, sequel: Sequel, mark: Mark, failure: Failure | None = None) -> None:
        if sequel.batch is not None and sequel.member is not None:
            await self.pay(await self.record(sequel.batch, (sequel.member, mark, failure)))

    async def _free(self, unique: Unique | None, id: str) -> None:
        if unique:
            await self._tools.uniques.free(unique.key, id)

    @property
    def _patience(self) -> float:
        return max(self._ledger.storage.lease, self._repeats * _PATIENCE_FOR_A_REPEAT)

    @contextmanager
    def _keeping(self, renewal: Renewal) -> Iterator[None]:
        storage = self._ledger.storage
        storage.keep(renewal, storage.lease)
        try:
            yield
        finally:
            storage.drop(renewal)


def _told_of(chain: ChainPlan, failure: Failure | None) -> ChainPlan:
    """Where a callback is a chain, each of its messages has the `context.failure`."""
    if failure is None:
        return chain
    told = [
        replace(step, headers=headers_for(replace(step, unique=None), Sequel(), None, failure))
        if isinstance(step, Send)
        else step
        for step in chain.steps
    ]
    return replace(chain, steps=told)


async def _finish_all(pending: list[Awaitable[None]]) -> None:
    first: Exception | None = None
    for each in pending:
        try:
            await each
        except Exception as error:
            first = first or error
    if first:
        raise first


@contextmanager
def _logging_refusal(what: str) -> Iterator[None]:
    """An outage is waited out. A refusal must not hold up the message that came before."""
    try:
        yield
    except MessengerError as error:
        if is_passing(error):
            raise
        logger.error("Cannot send %s. %s", what, error)
