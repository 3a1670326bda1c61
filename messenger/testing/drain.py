"""Running all that is queued, one message at a time, with the clock skipping over each wait."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from math import inf
from typing import Any

from messenger import clock
from messenger import headers as wire
from messenger.errors import describe
from messenger.handlers.host import Host
from messenger.loops import acall_io, on_caller
from messenger.shared.storage import Storage
from messenger.testing.commits import Commits
from messenger.testing.patterns import listing
from messenger.testing.stand_ins import StandIn
from messenger.transport import Delivery, Receiver
from messenger.wiring.application import Application
from messenger.wiring.workers import sources_of, workshop_of
from messenger.worker.fates import Source
from messenger.worker.limits import Summary
from messenger.worker.log import log_outcome
from messenger.worker.outcome import Kind, Outcome
from messenger.worker.processor import Processor

_MOST_RELEASES = 1000
_HANDLERS_OWN = SystemExit | asyncio.CancelledError


class MessagesParked(AssertionError):
    """Messages failed for good during a drain. They are in `bus.failed`."""

    def __init__(self, parked: Sequence[Outcome]) -> None:
        self.errors = [outcome.error for outcome in parked if outcome.error is not None]
        """What each one's last attempt raised."""
        lines = (
            f"{each.type}, on attempt {each.attempt}: {describe(error)}"
            for each, error in zip(parked, self.errors, strict=True)
        )
        super().__init__(
            f"{len(parked):,} failed for good and {'was' if len(parked) == 1 else 'were'} parked:"
            f"{listing(lines)}\nIf that is expected, use drain(allow_failures=True)."
        )
        self.__cause__ = self.errors[0]


def pass_time(storage: Storage, seconds: float) -> None:
    """A lock that is held until its release outlasts any wait, as it does in real time."""
    while seconds > 0:
        step = min(seconds, storage.renew_now())
        clock.skip(step)
        seconds -= step


class Drain:
    """A worker's `Processor` does the work. This only fetches, settles and keeps time."""

    def __init__(
        self,
        application: Application,
        stand_ins: Mapping[str, StandIn],
        commits: Commits,
        transports: Sequence[str],
        within: float,
        limit: int,
    ) -> None:
        self.parked: list[Outcome] = []
        self._storage = application.storage
        self._stand_ins = stand_ins
        self._commits = commits
        self._time_left = within
        self._limit = limit
        self._counts = Counter[Kind]()
        self._releases = Counter[str | None]()
        workshop = workshop_of(application)
        self._processors = [
            Processor(source, workshop, _TestHost(source, self._skip), is_trial=False)
            for source in sources_of(application, transports)
        ]

    async def run(self) -> Summary:
        async with AsyncExitStack() as stack:
            receivers = {}
            for processor in self._processors:
                link, queue = processor.source.link, processor.source.queue
                receivers[processor] = receiver = await acall_io(link.transport.receiver(queue))
                stack.push_async_callback(acall_io, receiver.close())
            while True:
                await self._commits.relay()
                looked_at = clock.ticks()
                if found := await acall_io(_fetch(receivers)):
                    await self._process(*found, receivers[found[0]])
                elif not self._skip(self._next_due(looked_at) - clock.ticks()):
                    break
        self._skip(self._time_left)
        return Summary("drained", *(self._counts[kind] for kind in Kind))

    async def _process(self, processor: Processor, delivery: Delivery, receiver: Receiver) -> None:
        if self._has_waited_enough(delivery):
            return  # The receiver holds it until the end, and then hands it back.
        if self._counts.total() - self._counts[Kind.RELEASED] >= self._limit:
            raise AssertionError(
                f"There is more to do after {self._limit:,} deliveries, next a "
                f"{delivery.headers[wire.TYPE]}. If messages dispatch each other for ever, use "
                "drain(within=seconds). If there are just many, raise limit=."
            )
        # As in a worker, a task of its own keeps its context variables from the next.
        outcome = await asyncio.create_task(processor.process(delivery))
        # A worker outlives whatever a handler raises, but Ctrl-C and `pytest.fail` end a test.
        if outcome.error is not None and not isinstance(outcome.error, Exception | _HANDLERS_OWN):
            raise outcome.error
        while outcome.successors or outcome.steps:
            if not outcome.successors:
                await outcome.steps[0]()
                del outcome.steps[0]
                continue
            link, packet = outcome.successors.pop(0)
            if error := await link.submit(packet):
                raise error
        await acall_io(receiver.ack([delivery]))
        log_outcome(outcome, processor.source.link.name)
        self._count(outcome)

    def _count(self, outcome: Outcome) -> None:
        self._counts[outcome.kind] += 1
        if outcome.kind is Kind.FAILED:
            self.parked.append(outcome)
        elif outcome.kind is Kind.RELEASED:
            self._releases[outcome.id] += 1

    def _has_waited_enough(self, delivery: Delivery) -> bool:
        """Real time passes too, so one that is released with no delay is always due again."""
        releases = self._releases[delivery.id]
        if releases >= _MOST_RELEASES and self._time_left == inf:
            raise AssertionError(
                f"{delivery.headers[wire.TYPE]} was released {releases:,} times, and is still "
                "queued. If it waits for something that the test does later, such as letting go "
                "of a lock, use drain(within=seconds)."
            )
        return releases >= (_MOST_RELEASES if self._time_left else 1)

    def _next_due(self, after: float) -> float:
        sources = (processor.source for processor in self._processors)
        times = (self._stand_ins[s.link.name].next_due(s.queue, after) for s in sources)
        return min((time for time in times if time is not None), default=inf)

    def _skip(self, seconds: float) -> bool:
        """False if that would go past the end of this drain."""
        if seconds == inf or seconds > self._time_left:
            return False
        pass_time(self._storage, seconds)
        self._time_left -= max(seconds, 0)
        return True


async def _fetch(receivers: Mapping[Processor, Receiver]) -> tuple[Processor, Delivery] | None:
    for processor, receiver in receivers.items():
        for delivery in await receiver.receive(1, prefetch=1, wait=0):
            return processor, delivery
    return None


class _TestHost(Host):
    def __init__(self, source: Source, skip: Callable[[float], bool]) -> None:
        super().__init__(_on_the_tests_thread, (source.link, source.queue))
        self.timeout = source.timeout
        self._skip = skip

    async def wait(self, seconds: float) -> bool:
        return self._skip(seconds)


async def _on_the_tests_thread(function: Callable[[], Any]) -> Any:
    """That is where the test's database transaction lives."""

    def with_no_loop() -> Any:
        # In a worker it sees no loop, so it may use Django's ORM or `asyncio.run`.
        if (loop := asyncio._get_running_loop()) is None:
            return function()
        with ExitStack() as restore:
            if task := asyncio.current_task():  # A thread has one, whichever loop it belongs to.
                asyncio._leave_task(loop, task)
                restore.callback(asyncio._enter_task, loop, task)
            asyncio._set_running_loop(None)
            restore.callback(asyncio._set_running_loop, loop)
            return function()

    return await on_caller(with_no_loop)
