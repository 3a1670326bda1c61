"""Setting plans going, and moving on when one of their parts has ended.

Each step here can be repeated after a crash: ids are fixed in the plan, and a member counts once.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from messenger import headers as wire
from messenger.envelope import Status
from messenger.errors import MessageRejected, MessengerError, StoreError, is_passing
from messenger.handlers.handler import Handler
from messenger.handlers.host import Host
from messenger.handlers.lifecycle import Lifecycle
from messenger.loops import in_thread
from messenger.plans import BatchPlan, ChainPlan, Plan, Send, Sequel
from messenger.sender import raise_unsent
from messenger.shared.unique import UniqueKeys
from messenger.stamps import CauseStamp, Failure
from messenger.workflows.feeder import Feeder, More, keeping
from messenger.workflows.ledger import Aftermath, Count, Ledger
from messenger.workflows.outlets import Outlets, headers_for, packet_for
from messenger.workflows.record import CATCH, PROCEED, STOP, Mark, Record, Sheet

logger = logging.getLogger("messenger.workflows")


Counter = Callable[[str, Count], Awaitable[Sheet | None]]


class RunInline(Protocol):
    async def __call__(
        self, launcher: Launcher, send: Send, sequel: Sequel, failure: Failure | None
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
        self,
        tools: Tools,
        host: Host,
        *,
        repeats: bool,
        cause: CauseStamp | None = None,
        counter: Counter | None = None,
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
        self._counter = counter

    async def launch(self, plan: Plan, sequel: Sequel, failure: Failure | None = None) -> None:
        """`sequel` is what waits for it, and `failure` what a callback is to be told."""
        cause = self.cause
        if following := await self._start(plan, sequel, failure):
            await self.succeed(following)
        self.cause = cause  # What ran inline has caused its own sequel, not its siblings.

    async def succeed(self, sequel: Sequel) -> None:
        """Start the next step. If there is none, count it in its batch."""
        while sequel.chains:
            *outer, chain = sequel.chains
            if not chain.steps:
                await self._free(chain)
                sequel = replace(sequel, chains=tuple(outer))
                continue
            rest = replace(sequel, chains=(*outer, replace(chain, steps=chain.steps[1:])))
            if (following := await self._start(chain.steps[0], rest)) is None:
                return
            sequel = following
        await self._count(sequel, Mark.SUCCEEDED)

    async def fail(self, sequel: Sequel, failure: Failure, *, is_caught: bool = False) -> None:
        await self._free(*sequel.chains)
        for chain in reversed(sequel.chains):
            if chain.catch and not is_caught:
                with _logging_refusal(f"the catch of the chain {chain.id}"):
                    await self.launch(chain.catch, Sequel(batch=sequel.batch), failure)
        await self._count(sequel, Mark.FAILED, failure)

    async def skip(self, sequel: Sequel) -> None:
        await self._free(*sequel.chains)
        await self._count(sequel, Mark.SKIPPED)

    async def open_batch(self, plan: BatchPlan, sequel: Sequel, more: More = None) -> None:
        """Send the plan's members, and then those that `more` gives."""
        self._ledger.storage.require("A batch")
        # A refusal cancels the batch, which itself tells what waits for it.
        is_told = self._repeats and sequel.waits
        with _logging_refusal(f"all of the batch {plan.id}") if is_told else nullcontext():
            if earlier := await self.feeder(plan.id).open(plan, sequel, more):
                self._note_duplicate(sequel)
                if earlier.finished_at:  # This repeat ends here, and may have taken keys again.
                    await self._free(*sequel.chains)

    def feeder(self, batch: str) -> Feeder:
        return Feeder(self._ledger, batch, self._repeats, self._launch_together, self.pay)

    async def pay(self, sheet: Sheet | None) -> None:
        """Send the callbacks that a change made due. What is left unsent, a worker takes over."""
        if sheet is None or not sheet.due:
            return
        ledger, record, paid = self._ledger, sheet.record, list[str]()
        aftermath = await in_thread(ledger.aftermath, record.id)
        try:
            with keeping(ledger.storage, partial(ledger.renew_claim, record.id, sheet.due)):
                for name in sheet.due:
                    with _logging_refusal(f"the {name} of the batch {record.id}"):
                        await self._call_back(name, record, aftermath)
                        paid.append(name)
        finally:
            await in_thread(ledger.acquit, record.id, paid)

    async def _call_back(self, name: str, record: Record, aftermath: Aftermath) -> None:
        if name == PROCEED:  # In a task, or each batch that ends on the spot deepens the stack.
            await asyncio.create_task(self.succeed(aftermath.sequel))
        elif name == STOP:
            await self._stop(record, aftermath.sequel)
        elif callback := aftermath.callbacks.get(name):
            failure = None if record.has_succeeded and name != CATCH else record.failure
            await self.launch(callback, Sequel(batch=record.id), failure)

    async def _stop(self, record: Record, sequel: Sequel) -> None:
        if record.is_stopped or (record.failure and not record.allow_failures):
            cancelled = Failure(id=record.id, type="batch", error="The batch was cancelled.")
            await self.fail(sequel, record.failure or cancelled)
        else:  # It was a batch around it that was cancelled.
            await self.skip(sequel)

    async def _start(
        self, plan: Plan, sequel: Sequel, failure: Failure | None = None
    ) -> Sequel | None:
        """If it has succeeded on the spot, give what is to follow."""
        if isinstance(plan, BatchPlan):
            await self.open_batch(_told_of(plan, failure), sequel)
            return None
        uniques = self._tools.uniques
        if plan.unique and not await uniques.claim(plan.unique, plan.id, resuming=self._repeats):
            self._note_duplicate(sequel)
            return sequel
        if isinstance(plan, ChainPlan):
            inside = replace(sequel, chains=(*sequel.chains, _told_of(plan, failure)))
            if not plan.unique:
                return inside
        try:
            if isinstance(plan, ChainPlan):
                await self.succeed(inside)
                return None
            if (sending := self._send(plan, sequel, failure)) is not None:
                await sending
                return None
        except BaseException:
            with suppress(StoreError):
                await self._free(plan)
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
            try:
                raise_unsent(send.id, links, [await future for future in pending])
            except MessageRejected:
                packed = replace(send, body=packet.body, headers=packet.headers, unique=None)
                if sequel.member is None or not await self.host.keep(packed):
                    raise
                return
            self.status = Status.SENT
            if self._tools.lifecycle.watches_sends:
                name = send.headers[wire.TYPE]
                await self._tools.lifecycle.sent(send.id, name, send.message, links, self.host)

        return confirmed()

    async def _launch_together(self, members: list[tuple[Plan, Sequel]]) -> None:
        """The sends overlap. What runs inline does so in turn."""
        pending: list[Awaitable[None]] = []
        try:
            for plan, sequel in members:
                is_plain = isinstance(plan, Send) and not plan.unique
                if is_plain and (sending := self._send(plan, sequel, None)):  # type: ignore[arg-type]
                    pending.append(sending)
                elif self.host.home or self._leaves_at_once(plan):
                    pending.append(asyncio.create_task(self.launch(plan, sequel)))
                else:
                    await self.launch(plan, sequel)
        finally:
            await _finish_all(pending)

    def _leaves_at_once(self, plan: Plan) -> bool:
        if isinstance(plan, ChainPlan):
            return bool(plan.steps) and self._leaves_at_once(plan.steps[0])
        return isinstance(plan, Send) and bool(self._tools.outlets.links(plan))

    async def _count(self, sequel: Sequel, mark: Mark, failure: Failure | None = None) -> None:
        if sequel.place:
            batch, count = sequel.place[0], (sequel.place[1], mark, failure)
            if self._counter:
                await self.pay(await self._counter(batch, count))
            else:
                await self.pay(await in_thread(self._ledger.count, batch, [count]))

    async def _free(self, *plans: Send | ChainPlan) -> None:
        for plan in plans:
            if plan.unique:
                await self._tools.uniques.free(plan.unique.key, plan.id)

    def _note_duplicate(self, sequel: Sequel) -> None:
        """A part that is refused does not make the whole a duplicate."""
        if sequel == Sequel() and self.status is Status.HANDLED:
            self.status = Status.DUPLICATE


def _told_of[P: (ChainPlan, BatchPlan)](plan: P, failure: Failure | None) -> P:
    """Where a callback is a chain or a batch, each of its messages has the `context.failure`."""

    def told(part: Plan) -> Plan:
        if not isinstance(part, Send):
            return _told_of(part, failure)  # type: ignore[type-var]
        return replace(part, headers=headers_for(part, Sequel(), None, failure))

    if failure is None:
        return plan
    if isinstance(plan, ChainPlan):
        return replace(plan, steps=list(map(told, plan.steps)))
    return replace(plan, members=list(map(told, plan.members)))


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
