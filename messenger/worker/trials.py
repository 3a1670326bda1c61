"""Running the suspects: messages that keep coming back, each with the process to itself."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from messenger.errors import TransportError
from messenger.loops import acall_io
from messenger.threads import wait_for_event
from messenger.transport import CanCount, suspect_queue
from messenger.worker.runner import Lane, Runner

logger = logging.getLogger("messenger.worker")

_LOOK_INTERVAL = 5.0
_LOOK_PATIENCE = 2.0


class Trials:
    def __init__(self, runner: Runner, trial_lane: Callable[[Lane], Lane]) -> None:
        self.looked_at = 0.0
        self._runner = runner
        self._trial_lane = trial_lane
        self._is_due = asyncio.Event()
        runner.on_suspect = self.look_now
        self.look_now()

    def look_now(self) -> None:
        """No ordinary message starts before the look: suspects came earlier in the queue."""
        if not self._is_due.is_set():
            self._is_due.set()
            self._runner.holds += 1

    async def run(self) -> None:
        runner = self._runner
        leases = [lane.feed.link.transport.lease or _LOOK_INTERVAL for lane in runner.lanes]
        while not runner.slots.is_closed:
            await wait_for_event(self._is_due, min(_LOOK_INTERVAL, *leases))
            was_due, started = self._is_due.is_set(), monotonic()
            self._is_due.clear()
            for lane in runner.lanes:
                if await acall_io(lane.feed.is_open_for_work()) and await _has_suspects(lane):
                    with runner.holding(), suppress(TransportError):
                        await self._try_suspects(lane)
            self.looked_at = started
            runner.holds -= was_due
            runner.fill()

    async def _try_suspects(self, lane: Lane) -> None:
        runner = self._runner
        while runner.tasks:
            if not await self._change() and not await _has_suspects(lane):
                return  # Another worker was free sooner.
        for each in runner.lanes:
            await acall_io(each.feed.flush())
        if runner.slots.is_closed or lane.feed.is_paused:
            return
        trial = self._trial_lane(lane)
        await acall_io(trial.feed.open())
        logger.warning("Running the messages that keep coming back to %s alone.", lane.feed.queue)
        runner.trial = trial
        runner.fill()
        while not runner.slots.is_closed and (runner.tasks or not trial.feed.is_idle):
            await self._change()
            if lane.feed.is_paused and not trial.feed.is_paused:
                trial.feed.pause(True)
        if not runner.slots.is_closed:  # Or else the worker is closing all its feeds.
            await acall_io(trial.feed.stop())
            await acall_io(trial.feed.close())
            runner.trial = None

    async def _change(self) -> bool:
        self._runner.changed.clear()
        await wait_for_event(self._runner.changed, 0.5)
        return self._runner.changed.is_set()


async def _has_suspects(lane: Lane) -> bool:
    async def count() -> int | None:
        if isinstance(transport := lane.feed.link.transport, CanCount):
            with suppress(TransportError, TimeoutError):
                async with asyncio.timeout(_LOOK_PATIENCE):
                    return (await transport.count(suspect_queue(lane.feed.queue))).ready
        return None

    return bool(await acall_io(count()))
