"""Starting deliveries in the free slots, and settling each one's outcome."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from time import perf_counter

from messenger.envelope import new_id
from messenger.errors import MessengerError
from messenger.loops import acall_io
from messenger.threads import Answer, wait_for_event
from messenger.transport import Delivery, Packet
from messenger.worker.feed import Feed
from messenger.worker.limits import Limits
from messenger.worker.log import log_outcome
from messenger.worker.outcome import Outcome
from messenger.worker.processor import Processor
from messenger.worker.returns import TakenBack, counted_copy, identity, recounted_suspect
from messenger.worker.slots import Slots
from messenger.worker.timekeeper import message_tasks

logger = logging.getLogger("messenger.worker")

_PAUSE_BETWEEN_TRIES = 1.0

Observer = Callable[[Outcome, Delivery, str], None]
"""Told of each outcome and its transport, on the handlers' loop, as it is acknowledged."""


@dataclass(eq=False)
class Lane:
    """A feed, and what processes its deliveries."""

    feed: Feed
    processor: Processor
    is_trial: bool = False
    """It has the suspects, and runs them one by one while nothing else runs."""
    stalls: int = 0


class Runner:
    def __init__(
        self,
        limits: Limits,
        finish: Callable[[str], None],
        fail: Callable[[BaseException], None],
        observers: list[Observer],
    ) -> None:
        self.lanes: list[Lane] = []
        """In order of priority."""
        self.trial: Lane | None = None
        self.slots = Slots(limits.concurrency, self.fill)
        self.tasks: dict[asyncio.Task[None], tuple[Lane, Delivery]] = {}
        self.stopping = asyncio.Event()
        self.changed = asyncio.Event()
        self._observers = observers
        self.on_suspect: Callable[[], None] = lambda: None
        self.holds = 0
        self._limits = limits
        self._finish = finish
        self._fail = fail
        self._taken_back = TakenBack()
        self._together: dict[asyncio.Future[Answer], list[tuple[Lane, Delivery, Outcome]]] = {}
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()

    def fill(self) -> None:
        if self.trial:
            if not self.tasks:
                self._fill_from(self.trial)
            return
        for lane in self.lanes:
            self._fill_from(lane)
            # A queue further down has its turn only when this one is known to have nothing.
            if (not lane.feed.is_dry or lane.feed.ready) and not lane.stalls:
                return

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Meanwhile, no ordinary message starts."""
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1
            self.fill()

    def _fill_from(self, lane: Lane) -> None:
        feed, slots = lane.feed, self.slots
        while feed.ready and slots.free > 0 and not (self._limits.reason or feed.is_paused):
            try:
                delivery = feed.ready.popleft()
            except IndexError:  # The feed has just handed it back.
                return
            if delivery.lost:
                self._taken_back.remember(identity(delivery))
                feed.release(delivery)
            elif delivery.returns and self._takes_no_slot(lane, delivery):
                continue
            elif self.holds and not lane.is_trial:
                feed.ready.appendleft(delivery)
                return
            else:
                slots.free -= 1
                self._spawn(self._run(lane, delivery), lane, delivery)
                if reason := self._limits.count_start():
                    self._finish(reason)

    def _takes_no_slot(self, lane: Lane, delivery: Delivery) -> bool:
        """True if a returned delivery is dealt with, and false if it has to run."""
        while lane.feed.handed_back:
            self._taken_back.remember(lane.feed.handed_back.popleft())
        if outcome := self._taken_back.recall(delivery):
            self._spawn(self._settle(lane, delivery, outcome), lane, delivery)
            return True
        running = [each for its_lane, each in self.tasks.values() if its_lane is lane]
        if twin := self._taken_back.twin_among(running, delivery):
            if earlier := self._taken_back.stand_in(twin, delivery):
                lane.feed.release(earlier)
            return True
        place = (delivery, delivery.id or new_id(), lane.processor.source.queue)
        if lane.is_trial:
            copy = recounted_suspect(*place)
        else:
            in_order = self._limits.concurrency == 1
            copy = counted_copy(*place, in_order=in_order) if delivery.returns else None
            delivery.returns = 0
        if copy is not None:
            self.holds += 1
            self._spawn(self._replace(lane, delivery, copy), lane, delivery)
        return copy is not None

    async def _replace(self, lane: Lane, delivery: Delivery, copy: Packet) -> None:
        """Nothing starts until it is acknowledged, as another crash now would leave two of it."""
        feed = lane.feed
        try:
            if error := await feed.link.submit(copy):
                logger.warning("Cannot count a return of %s, so it runs now. %s", copy.id, error)
                delivery.returns = 0
                feed.ready.appendleft(delivery)
                return
            self._limits.await_successor(feed, copy.id, copy.delay)
            feed.ack(delivery)
            if not copy.delay:
                self.on_suspect()
            await acall_io(feed.flush())
        finally:
            self.holds -= 1
            self.fill()

    def _spawn(
        self, work: Coroutine[None, None, None], lane: Lane, delivery: Delivery
    ) -> asyncio.Task[None]:
        task = self._loop.create_task(work, context=(context := self._context.copy()))
        context.run(message_tasks.set, (task,))
        self.tasks[task] = (lane, delivery)
        task.add_done_callback(self._on_task_done, context=context)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        lane, delivery = self.tasks.pop(task)
        message_tasks.set(())  # Or the task and its context would keep each other alive.
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)
        if delivery.lost and all(delivery is not each for _, each in self.tasks.values()):
            self._free_stand_in(lane, delivery)
        if self.holds or self.slots.is_closed:
            self.changed.set()
            self.fill()

    def _free_stand_in(self, lane: Lane, twin: Delivery) -> None:
        """One that came just too late for its twin's outcome would be held for ever."""
        if stand_in := self._taken_back.stand_in(twin, None):
            lane.feed.ready.appendleft(stand_in)
            self.fill()

    async def _run(self, lane: Lane, delivery: Delivery) -> None:
        started = perf_counter()
        outcome = await lane.processor.process(delivery)
        outcome.seconds = perf_counter() - started
        if reason := self._limits.count(outcome, lane.feed):
            self._finish(reason)
        if outcome.shortcut and len(outcome.steps) == 1:
            if outcome.shortcut not in self._together:
                self._together[outcome.shortcut] = []
                self._spawn(self._settle_together(outcome.shortcut), lane, delivery)
            self._together[outcome.shortcut].append((lane, delivery, outcome))
        elif outcome.successors or outcome.steps or delivery.lost:
            # This waits, so do it in a task that no handler can cancel.
            settling = self._spawn(self._settle(lane, delivery, outcome), lane, delivery)
            if outcome.keeps_slot:
                return settling.add_done_callback(lambda _: self.slots.give())
        else:
            self._acknowledge(lane, delivery, outcome)
        return self.slots.give()

    async def _settle_together(self, shortcut: asyncio.Future[Answer]) -> None:
        is_enough, _ = await asyncio.shield(shortcut)
        for lane, delivery, outcome in self._together.pop(shortcut):
            if is_enough and not delivery.lost:
                outcome.steps.clear()
                self._acknowledge(lane, delivery, outcome)
            else:
                self._spawn(self._settle(lane, delivery, outcome), lane, delivery)

    async def _settle(self, lane: Lane, delivery: Delivery, outcome: Outcome) -> None:
        """Acknowledge only once all that follows is recorded. Until then, hold the delivery."""
        while True:
            if delivery.lost and (stand_in := self._taken_back.stand_in(delivery, None)):
                lane.feed.release(delivery)
                delivery = stand_in
                self.tasks[asyncio.current_task()] = (lane, delivery)  # type: ignore[index]
            if delivery.lost:
                logger.warning("The broker took %s back while it ran.", outcome.id)
                self._taken_back.remember(identity(delivery), outcome)
                return lane.feed.release(delivery)
            try:
                if outcome.successors:
                    link, packet = outcome.successors[0]
                    if error := await link.submit(packet):
                        raise error
                    del outcome.successors[0]
                elif outcome.steps:
                    await outcome.steps[0]()
                    del outcome.steps[0]
                else:
                    return self._acknowledge(lane, delivery, outcome)
            except MessengerError as error:
                logger.warning("Cannot record the outcome of %s yet. %s", outcome.id, error)
                if self._limits.reason:
                    return lane.feed.release(delivery)
                lane.stalls += 1
                self.fill()
                await wait_for_event(self.stopping, _PAUSE_BETWEEN_TRIES)
                lane.stalls -= 1

    def _acknowledge(self, lane: Lane, delivery: Delivery, outcome: Outcome) -> None:
        lane.feed.ack(delivery)
        log_outcome(outcome, lane.feed.link.name)
        for observer in self._observers:
            observer(outcome, delivery, lane.feed.link.name)
