"""What a bus does with a chain, a batch or a plan."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from messenger import headers as wire
from messenger.arrival import read_message, read_stamps
from messenger.batch_status import BatchStatus
from messenger.catalog import Catalog
from messenger.dispatcher import CALLER, Dispatcher
from messenger.envelope import Envelope, Status
from messenger.errors import StoreError, describe
from messenger.handlers.attempt import Attempt
from messenger.handlers.guard import STORE_PAUSE, insist
from messenger.handlers.host import Host
from messenger.handlers.lifecycle import Lifecycle
from messenger.loops import in_thread, run_blocking
from messenger.plans import Plan, Send, Sequel
from messenger.shared.unique import UniqueKeys
from messenger.stamps import (
    BatchStamp,
    CauseStamp,
    ChainStamp,
    Failure,
    HoldStamp,
    ReceivedStamp,
    Stamp,
    UniqueStamp,
)
from messenger.steps import Addition, Amendment, Batch
from messenger.workflows.batches import Batches
from messenger.workflows.launcher import Defer, InlineFailure, Launcher, Tools
from messenger.workflows.ledger import Ledger
from messenger.workflows.outlets import Outlets, headers_for
from messenger.workflows.planner import Planner, derived_id
from messenger.workflows.record import Mark, Sheet

logger = logging.getLogger("messenger.workflows")

Look = Callable[[str], Awaitable[BatchStatus | None]]

_IN_A_CHAIN = ChainStamp()
_LONGEST_SWEEP_INTERVAL = 5.0


class Engine:
    def __init__(
        self,
        outlets: Outlets,
        ledger: Ledger,
        lifecycle: Lifecycle,
        catalog: Catalog,
        buses: Mapping[str | None, Dispatcher],
        batches: Batches,
        defer: Defer,
    ) -> None:
        """In `buses`, None is the default one."""
        self.ledger = ledger
        self.batches = batches
        self.uniques = UniqueKeys(ledger.storage)
        self.tools = Tools(outlets, ledger, self.uniques, lifecycle, self._run_inline)
        self.watcher: Callable[[Plan, Status], None] | None = None
        """A test's, told of each plan that has been launched, whole."""
        self._catalog = catalog
        self._buses = buses
        self._defer = defer

    async def start(self, envelope: Envelope[Any], bus: Dispatcher, host: Host) -> Envelope[Any]:
        """Dispatch a workflow. From a worker's `host` it is a follow-on, and may be repeated."""
        workflow, hold = envelope.message, envelope.last(HoldStamp)
        planner = Planner(bus, self.ledger.storage, self.tools.outlets.check_followable, envelope)
        if isinstance(workflow, Amendment):
            return envelope.with_message(
                replace(workflow, steps=await planner.steps(workflow.steps))
            )
        if isinstance(workflow, Addition):
            return envelope.with_status(await self._add(envelope, planner, host))
        is_needed_whole = hold or host.home or self.watcher or envelope.last(UniqueStamp)
        if isinstance(workflow, Batch) and not is_needed_whole:
            plan = await planner.empty_batch()
            more = planner.chunks(workflow.members)
            plan.members = await _first(more, workflow.members)
            status = await self._with_launcher(host, lambda go: go.open_batch(plan, Sequel(), more))
        elif hold:
            await hold.holder.hold(await planner.whole())
            status = hold.holder.status
        else:
            status = await self.launch(await planner.whole(), host)
        return envelope.with_status(status)

    async def launch(self, plan: Plan, host: Host = CALLER, *, repeats: bool = False) -> Status:
        """`repeats` says that the caller will launch it again unless this returns."""
        status = await self._with_launcher(host, lambda go: go.launch(plan, Sequel()), repeats)
        if self.watcher:
            self.watcher(plan, status)
        return status

    async def pay(self, sheet: Sheet) -> None:
        await self._with_launcher(CALLER, lambda launcher: launcher.pay(sheet), repeats=True)

    def sweep(self, host: Host) -> float:
        """End what dead processes left open. Gives the time until it is worth doing again."""
        for id in self.ledger.watched():
            if (sheet := self.ledger.take_over(id)) and sheet.due:
                run_blocking(Launcher(self.tools, host, repeats=True).pay(sheet))
        return min(self.ledger.storage.lease / 2, _LONGEST_SWEEP_INTERVAL)

    async def admit(self, sequel: Sequel, look: Look) -> tuple[Stamp, ...] | None:
        """The stamps that tell its handlers where it belongs. None if it is to be skipped."""
        stamps = (_IN_A_CHAIN,) if sequel.chains else ()
        if sequel.batch is None or (batch := await look(sequel.batch)) is None:
            return stamps
        may_be_off = (batch.cancelled or batch.parent) and sequel.member is not None
        if may_be_off and await self._is_called_off(sequel.place, look):
            return None
        return (*stamps, BatchStamp(batch=batch, member=sequel.member))

    async def _is_called_off(self, place: tuple[str, int] | None, look: Look) -> bool:
        if place is None or (batch := await look(place[0])) is None:
            return False
        if not (batch.cancelled or await self._is_called_off(batch.parent, look)):
            return False
        # One that has failed is being replayed.
        return await in_thread(self.ledger.mark_of, *place) != Mark.FAILED

    async def _add(self, envelope: Envelope[Addition], planner: Planner, host: Host) -> Status:
        addition = envelope.message
        more = planner.chunks(addition.members)
        members = await _first(more, addition.members)
        by_member = addition.by_member if host.home else None
        feed = derived_id(envelope.id, len(members))
        return await self._with_launcher(
            host, lambda go: go.feeder(addition.batch).add(feed, members, more, by_member)
        )

    async def _with_launcher(
        self, host: Host, work: Callable[[Launcher], Awaitable[None]], repeats: bool = False
    ) -> Status:
        launcher = Launcher(self.tools, host, repeats=repeats or host.home is not None)
        while True:
            try:
                await work(launcher)
                break
            except StoreError as error:  # A handler that has succeeded does not fail for this.
                if host.home is None or not await host.wait(STORE_PAUSE):
                    raise
                logger.warning("%s", error)
        if launcher.errors:
            raise launcher.errors[0]
        return launcher.status

    async def _run_inline(
        self, launcher: Launcher, send: Send, sequel: Sequel, failure: Failure | None
    ) -> Sequel | None:
        if self._defer(self.tools, launcher, send, sequel, failure):
            return None
        attempt, name = Attempt(launcher.host), send.headers[wire.TYPE]
        try:
            if (stamps := await self.admit(sequel, self.batches.afind)) is None:
                await launcher.skip(sequel)
                return None
            headers = headers_for(send, sequel, launcher.cause, failure)
            state = wire.read_state(headers)
            transport = send.transports[0] if send.transports else None
            received = ReceivedStamp(transport=transport or "sync", queue="")
            message = send.message or read_message(self._catalog, name, send.body)
            envelope = Envelope(message, send.id, (*read_stamps(headers, state), *stamps, received))
            bus = self._buses.get(state.bus) or self._buses[None]
            await bus.work(envelope, attempt, transport)
            for handler in filter(None, attempt.errors):
                await bus.run_on_failure(handler, envelope, attempt)
        finally:
            if send.unique:
                await insist(launcher.host, partial(self.uniques.free, send.unique.key, send.id))
        launcher.cause = cause_of(envelope)
        if not attempt.errors:
            return amended(sequel, attempt.amendments)
        error = next(iter(attempt.errors.values()))
        others = {h.digest for h in bus.handlers_for(type(message)) if h not in attempt.errors}
        skip = frozenset(() if None in attempt.errors else others)
        launcher.failures.append(InlineFailure(send, sequel, attempt.errors, skip))
        record = await in_thread(self.ledger.find, sequel.batch) if sequel.batch else None
        if record and record.allow_failures and sequel.member is not None:
            logger.error("%s of the batch %s failed.", name, record.id, exc_info=error)
        else:
            launcher.errors.append(error)
        await launcher.fail(sequel, Failure(id=send.id, type=name, error=describe(error)))
        return None


def cause_of(envelope: Envelope[Any]) -> CauseStamp:
    return CauseStamp(correlation_id=envelope.correlation_id, causation_id=envelope.id)


def amended(sequel: Sequel, amendments: Sequence[Amendment]) -> Sequel:
    for amendment in amendments:
        steps: list[Any] = list(amendment.steps)
        sequel = sequel.amended(*((steps, []) if amendment.at_front else ([], steps)))
    return sequel


async def _first(chunks: Any, members: object) -> list[Plan]:
    """All of a list, so that a mistake in it sends nothing; of anything else, the first few."""
    if isinstance(members, list | tuple):
        return [plan async for chunk in chunks for plan in chunk]
    return await anext(chunks, [])
