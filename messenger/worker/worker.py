"""Running deliveries in a fixed number of slots, and settling each one's outcome."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from time import perf_counter
from types import FrameType

from messenger.admin import risks
from messenger.catalog import Catalog
from messenger.dispatcher import Dispatcher
from messenger.loops import acall_io, new_event_loop
from messenger.threads import Mailbox, ThreadPool, wait_for_event
from messenger.transport import Delivery
from messenger.worker.feed import Feed
from messenger.worker.limits import Limits, Summary
from messenger.worker.log import log_outcome
from messenger.worker.outcome import Outcome
from messenger.worker.processor import Processor, Source

logger = logging.getLogger("messenger.worker")

_RESEND_PAUSE = 1.0


class Worker:
    """Made by `bus.worker()`, and run once."""

    def __init__(
        self,
        sources: Sequence[Source],
        catalog: Catalog,
        buses: Mapping[str | None, Dispatcher],
        limits: Limits,
        stop_signals: Sequence[signal.Signals],
    ) -> None:
        self._sources = sources
        self._catalog = catalog
        self._buses = buses
        self._limits = limits
        self._stop_signals = stop_signals
        self._reason: str | None = None
        self._wakeups: Mailbox[None] | None = None
        self._stopping = asyncio.Event()
        self._feeds: dict[Feed, Processor] = {}
        self._stalled: list[Feed] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._free_slots = limits.concurrency
        self._started = 0
        self._crash: BaseException | None = None

    def run(self) -> Summary:
        """Block until it stops. On the main thread, SIGTERM and SIGINT stop it cleanly."""
        with self._stopping_on_signals(), asyncio.Runner(loop_factory=new_event_loop) as runner:
            loop = runner.get_loop()
            task = loop.create_task(self.arun())
            while not task.done():
                # asyncio lets these out of any task, and a handler may have started that task.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(task)
            return task.result()

    async def arun(self) -> Summary:
        """Run handlers on this loop until it stops. Cancelling it is a clean stop too."""
        if self._wakeups is not None:
            raise RuntimeError("A worker runs once. Get another from bus.worker().")
        loop = asyncio.get_running_loop()
        self._wakeups = Mailbox(loop, lambda _: self._on_wakeup())
        self._context = copy_context()
        pool = ThreadPool(self._limits.concurrency, "messenger-handler")
        for source in self._sources:
            feed = self._feed(source)
            self._feeds[feed] = Processor(source, self._catalog, self._buses, pool.run)
        try:
            for feed in self._feeds:
                if self._reason is None:
                    await acall_io(feed.open())
            for link in dict.fromkeys(source.link for source in self._sources):
                for risk in await acall_io(risks(link)):
                    logger.warning("%s", risk)
            queues = ", ".join(feed.queue for feed in self._feeds)
            logger.info("Consuming %s, %d at a time.", queues, self._limits.concurrency)
            self._on_wakeup()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._limits.seconds):
                    await self._stopping.wait()
            self.stop("time limit reached")
        finally:
            self.stop("cancelled")
            await asyncio.shield(self._drain())
            pool.close()
        if self._crash:
            raise self._crash
        summary = self._limits.summary(self._reason or "")
        logger.info(
            "Stopped (%s): %d handled, %d retried, %d failed.",
            *(summary.reason, summary.handled, summary.retried, summary.failed),
        )
        return summary

    def stop(self, reason: str = "asked to stop") -> None:
        """From any thread: start nothing more, let running handlers finish, hand back the rest."""
        self._reason = self._reason or reason
        self._wake()

    def _feed(self, source: Source) -> Feed:
        return Feed(
            source.link,
            source.queue,
            self._wake,
            slots=self._limits.concurrency,
            limit=self._limits.deliveries,
            outranks_others=source is not self._sources[-1],
            watch_for_empty=self._limits.when_empty,
        )

    def _wake(self) -> None:
        if self._wakeups is not None:
            with suppress(RuntimeError):  # The loop has closed: the worker has already stopped.
                self._wakeups.post(None)

    def _on_wakeup(self) -> None:
        for feed in self._feeds:
            if feed.crash:
                self._fail(feed.crash)
        self._fill_slots()
        if self._limits.when_empty and self._limits.all_empty(list(self._feeds)):
            self._reason = self._reason or "nothing left to do"
        if self._reason is not None:
            self._stopping.set()

    def _fill_slots(self) -> None:
        for feed in self._feeds:
            while feed.ready:
                if not self._free_slots or self._reason is not None:
                    return
                with suppress(IndexError):  # The feed may just have handed it back.
                    self._start(feed, feed.ready.popleft())
            # A queue further down has its turn only when this one is known to have nothing.
            if (not feed.is_dry or feed.ready) and feed not in self._stalled:
                return

    def _start(self, feed: Feed, delivery: Delivery) -> None:
        if delivery.lost:
            feed.release(delivery)
            return
        self._free_slots -= 1
        self._started += 1
        self._spawn(self._run(feed, delivery))
        if self._started == self._limits.deliveries:
            self.stop("message limit reached")

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    async def _run(self, feed: Feed, delivery: Delivery) -> None:
        started = perf_counter()
        outcome = await self._feeds[feed].process(delivery)
        outcome.seconds = perf_counter() - started
        if reason := self._limits.count(outcome, feed):
            self.stop(reason)
        self._free_slots += 1
        self._fill_slots()
        if outcome.successors:  # This waits, so do it in a task that no handler can cancel.
            self._spawn(self._settle(feed, delivery, outcome))
        else:
            await self._settle(feed, delivery, outcome)

    async def _settle(self, feed: Feed, delivery: Delivery, outcome: Outcome) -> None:
        """Acknowledge only once every successor is confirmed. Until then, hold the delivery."""
        for link, packet in outcome.successors:
            while not delivery.lost and (error := await link.submit(packet)):
                logger.error("Cannot record the outcome of %s yet. %s", outcome.id, error)
                if self._reason is not None:
                    feed.release(delivery)
                    return
                self._stalled.append(feed)
                self._fill_slots()
                await wait_for_event(self._stopping, _RESEND_PAUSE)
                self._stalled.remove(feed)
        feed.ack(delivery)
        if delivery.lost:
            logger.warning(
                "The broker took %s back while it ran, so it will run again.", outcome.id
            )
        else:
            log_outcome(outcome, feed.link.name)

    def _fail(self, error: BaseException) -> None:
        """A fault of ours or of a backend's. What is unsettled comes back to the next worker."""
        if self._crash is None:
            self._crash = error
            self.stop("internal error")

    async def _drain(self) -> None:
        self._stopping.set()
        if self._tasks:
            logger.info(
                "Stopping (%s) once %d in hand have finished.", self._reason, len(self._tasks)
            )
        await asyncio.gather(*(acall_io(feed.stop()) for feed in self._feeds))
        while self._tasks:
            await asyncio.wait(self._tasks)
        await asyncio.gather(*(acall_io(feed.close()) for feed in self._feeds))

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        signals = self._stop_signals if is_main else ()
        pid = os.getpid()

        def on_signal(number: int, _: FrameType | None) -> None:
            # A second signal ends the process at once; the broker keeps what was unsettled.
            for each in signals:
                signal.signal(each, signal.SIG_DFL)
            if os.getpid() == pid:
                self.stop(signal.Signals(number).name)
            else:  # A child that a handler forked is no worker, and should simply die.
                signal.raise_signal(number)

        previous = {each: signal.signal(each, on_signal) for each in signals}
        try:
            yield
        finally:
            for each, handler in previous.items():
                signal.signal(each, handler)
