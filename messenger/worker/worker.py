"""A worker's life: connecting, running until something stops it, and draining."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Container, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import inf
from time import monotonic

from messenger.admin import risks
from messenger.errors import TransportError, TransportUnavailable
from messenger.events import LifecycleEvent, WorkerStarted, WorkerStopped
from messenger.loops import acall_io, new_event_loop, start_io
from messenger.signals import catch
from messenger.threads import Mailbox, ThreadPool, wait_for_event
from messenger.transport import suspect_queue
from messenger.worker.chores import Chore, Chores, Supplier
from messenger.worker.fates import Source
from messenger.worker.feed import Feed
from messenger.worker.host import WorkerHost
from messenger.worker.limits import Limits, Summary
from messenger.worker.processor import Processor, Workshop
from messenger.worker.runner import Lane, Observer, Runner
from messenger.worker.timekeeper import Timekeeper
from messenger.worker.trials import Trials

logger = logging.getLogger("messenger.worker")

OVERRAN = "a handler ran past its timeout"
EMPTY = "nothing left to do"

_TIME_TO_CANCEL = 1.0
_TIME_TO_RECORD = 15.0
_TIME_TO_EXIT = 3.0
_PAUSE_BETWEEN_CONNECTS = 1.0

Deadline = Callable[[], float | None]
"""Asked again whenever something changes."""


class Worker:
    """Made by `bus.worker()`, and run once."""

    def __init__(
        self,
        sources: Sequence[Source],
        workshop: Workshop,
        chores: Mapping[str, Chore],
        limits: Limits,
        stop_signals: Sequence[signal.Signals],
    ) -> None:
        self.sources = sources
        self.limits = limits
        self.end_process_within: Callable[[float], None] = lambda seconds: None
        """Set by whoever owns the process. It is called from any thread."""
        self.waits_for_broker = False
        """Set it if this worker carries on from another: a broker that is down is an outage."""
        self._workshop = workshop
        self.chores = dict(chores)
        """Add to these, and to `observers` and `farewells`, before it runs."""
        self.observers: list[Observer] = []
        self.farewells: list[Callable[[], object]] = []
        """Blocking calls for when all is settled."""
        self._doing = Chores()
        self.transports = tuple(dict.fromkeys(source.link.name for source in sources))
        self._trying: asyncio.Task[None] | None = None
        self._stop_signals = stop_signals
        self._wakeups: Mailbox[None] | None = None
        self.feeds = [self._feed(source) for source in sources]
        self._hosts: list[WorkerHost] = []
        self._give_up_at: float | None = None
        self.crash: BaseException | None = None

    @property
    def has_started(self) -> bool:
        return self._trying is not None

    @property
    def busy(self) -> int:
        """How many of its slots are taken."""
        free = max(self._runner.slots.free, 0) if self.has_started else self.limits.concurrency
        return self.limits.concurrency - free

    @property
    def longest_lease(self) -> float:
        """By this long after its death, all that it held is back in the queues."""
        return max(source.link.transport.lease or 0 for source in self.sources)

    def run(self) -> Summary:
        """Block until it stops. On the main thread, SIGTERM and SIGINT stop it cleanly.

        Raises `HandlerTimeout` if a handler is still running past its timeout. Exit then.
        """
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
        self._assemble()
        try:
            await self._connect()
            await wait_for_event(self._runner.stopping, self.limits.seconds_left())
            if not self.limits.reason:
                self.finish("time limit reached")
        except BaseException:
            self.stop("cancelled")
            raise
        finally:
            await asyncio.shield(self._drain())
        if self.crash:
            self.end_process_within(_TIME_TO_EXIT)
            raise self.crash
        summary = self.limits.summary()
        logger.info(
            "Stopped (%s): %d handled, %d retried, %d failed.",
            *(summary.reason, summary.handled, summary.retried, summary.failed),
        )
        if self._timekeeper.overrun:
            self.end_process_within(0)
            raise self._timekeeper.overrun
        self.end_process_within(_TIME_TO_EXIT)
        return summary

    def stop(self, reason: str = "asked to stop") -> None:
        """From any thread: `finish`, and give up on what still runs after the grace period."""
        if self._give_up_at is None:
            self._give_up_at = monotonic() + self.limits.grace
            time_to_record = _TIME_TO_RECORD if reason == OVERRAN else 0
            self.end_process_within(self.limits.grace + time_to_record + _TIME_TO_EXIT)
        self.finish(reason)

    def finish(self, reason: str) -> None:
        """From any thread: start nothing more, hand back the rest, let running handlers end."""
        is_first = self.limits.reason is None
        if is_first or self.limits.reason == OVERRAN:  # After any other, nothing takes our place.
            self.limits.reason = reason
        if is_first:  # Not from the handlers' loop, which one of them may be blocking.
            for feed in self.feeds:
                start_io(feed.stop())
        self._wake()

    async def abandon(self) -> None:
        """On the I/O loop, just before the process ends with its handlers' loop still blocked."""
        feeds = [feed for feed in self._open_feeds() if feed.held]
        await asyncio.gather(*(feed.give_up(list(feed.held)) for feed in feeds))

    def _assemble(self) -> None:
        self._runner = Runner(self.limits, self.finish, self._fail, self.observers)
        self._timekeeper = Timekeeper(lambda: self.stop(OVERRAN), self._on_blocked)
        # An overrunning handler keeps its thread, and its `on_failure` needs another.
        self._pool = ThreadPool(2 * self.limits.concurrency, "messenger-handler")
        self._runner.lanes = list(map(self._lane, self.sources, self.feeds, strict=True))
        self._trials = Trials(self._runner, self._trial_lane)
        self._wakeups = Mailbox(asyncio.get_running_loop(), lambda _: self._on_wakeup())

    async def _connect(self) -> None:
        """A stop does not wait for a broker that is slow to answer."""

        async def connect() -> None:
            for feed in self.feeds:
                await self._open(feed)
            for link in dict.fromkeys(source.link for source in self.sources):
                with suppress(TransportError):  # It has connected, so this is an outage.
                    for risk in await acall_io(risks(link)):
                        logger.warning("%s", risk)

        self._on_wakeup()
        connecting = await self._run_until(connect(), lambda: 0 if self.limits.reason else None)
        if connecting.done():
            connecting.result()
        if not self.limits.reason:
            queues = ", ".join(feed.queue for feed in self.feeds)
            logger.info("Consuming %s, %d at a time.", queues, self.limits.concurrency)
            await self._announce(WorkerStarted(transports=self.transports))
            self._trying = asyncio.create_task(self._try_suspects())
            self._doing.start(self.chores)

    async def _open(self, feed: Feed) -> None:
        is_first = True
        while True:
            try:
                return await acall_io(feed.open())
            except TransportUnavailable as error:
                if not self.waits_for_broker:
                    raise
                if is_first:
                    logger.warning("Lost %s, and will keep trying. %s", feed.queue, error)
                is_first = False
            if (left := self.limits.seconds_left()) is not None and left <= 0:
                return self.finish("time limit reached")
            await asyncio.sleep(_PAUSE_BETWEEN_CONNECTS)

    async def _announce(self, event: LifecycleEvent, patience: float = inf) -> None:
        """A listener that hangs gets no longer than a handler would."""
        started = monotonic()

        def deadline() -> float | None:
            end = min(started + patience, self._give_up_at or inf)
            return None if end == inf else max(end, started + _TIME_TO_CANCEL)

        telling = self._workshop.engine.tools.lifecycle.announce(event, self._hosts[0])
        if not (await self._run_until(telling, deadline)).done():
            self._hosts[0].has_given_up = True
            logger.warning("A listener of %s has not returned.", type(event).__name__)

    async def _run_until(
        self, work: Coroutine[None, None, None], deadline: Deadline
    ) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._runner.changed.set())
        try:
            await self._wait_until(task.done, deadline)
        finally:
            task.cancel()
        return task

    async def _try_suspects(self) -> None:
        try:
            await self._trials.run()
        except Exception as error:
            self._fail(error)

    def _feed(self, source: Source) -> Feed:
        return Feed(
            source.link,
            source.queue,
            self._wake,
            slots=self.limits.concurrency,
            limit=self.limits.deliveries,
            outranks_others=source is not self.sources[-1],
            watch_for_empty=self.limits.when_empty,
        )

    def _lane(self, source: Source, feed: Feed, is_trial: bool = False) -> Lane:
        host = WorkerHost(feed, self._pool, self._runner.slots, self._timekeeper, source, is_trial)
        self._hosts.append(host)
        return Lane(feed, Processor(source, self._workshop, host, is_trial=is_trial), is_trial)

    def _trial_lane(self, lane: Lane) -> Lane:
        source = lane.processor.source
        queue = suspect_queue(source.queue)
        slots = self.limits.concurrency
        feed = Feed(
            source.link,
            queue,
            self._wake,
            slots=slots,
            limit=1,
            has_suspects=True,
            watch_for_empty=True,
        )
        del self._hosts[len(self.sources) :]
        return self._lane(source, feed, is_trial=True)

    def _open_feeds(self) -> list[Feed]:
        return [*self.feeds, *([self._runner.trial.feed] if self._runner.trial else [])]

    def _wake(self) -> None:
        if self._wakeups is not None:
            with suppress(RuntimeError):  # The loop has closed: the worker has already stopped.
                self._wakeups.post(None)

    def _on_wakeup(self) -> None:
        runner = self._runner
        for feed in self._open_feeds():
            if feed.crash:
                self._fail(feed.crash)
        runner.fill()
        if self.limits.when_empty and not runner.holds and self._is_all_empty():
            if self._trials.looked_at < self.limits.awaited:
                self._trials.look_now()
            else:
                self.limits.reason = self.limits.reason or EMPTY
        if self.limits.reason is not None:
            runner.slots.close()
            runner.stopping.set()
        runner.changed.set()

    def _is_all_empty(self) -> bool:
        chores: list[object] = list(self.chores.values())
        suppliers = [chore for chore in chores if isinstance(chore, Supplier)]
        return self.limits.all_empty([*self.feeds, *suppliers])

    def _on_blocked(self) -> None:
        self.stop(OVERRAN)
        self.end_process_within(0)

    def _fail(self, error: BaseException) -> None:
        """A fault of ours or of a backend's. What is unsettled comes back to the next worker."""
        if self.crash is None:
            self.crash = error
            self.stop("internal error")

    async def _drain(self) -> None:
        runner, overrunning = self._runner, self._timekeeper.overrunning
        self._on_wakeup()
        self._doing.stop()
        if self._trying:
            self._trying.cancel()
        if runner.tasks:
            logger.info(
                "Stopping (%s) once %d in hand have finished.",
                self.limits.reason,
                len(runner.tasks),
            )
        await asyncio.gather(*(acall_io(feed.stop()) for feed in self._open_feeds()))
        if not await self._wait_for_tasks(lambda: self._give_up_at, sparing=overrunning):
            await self._give_up([task for task in runner.tasks if task not in overrunning])
        if overrunning:
            self._timekeeper.fail_the_overrunning()
            deadline = monotonic() + _TIME_TO_RECORD
            await self._wait_for_tasks(lambda: deadline)
        await asyncio.gather(*(acall_io(feed.close()) for feed in self._open_feeds()))
        if self._trying and not overrunning:
            stopped = WorkerStopped(transports=self.transports, reason=self.limits.reason or "")
            await self._announce(stopped, self.limits.grace)
        await asyncio.to_thread(self._doing.join, self.farewells if self._trying else ())
        self._timekeeper.close()
        self._pool.close()

    async def _wait_for_tasks(self, deadline: Deadline, sparing: Container[object] = ()) -> bool:
        tasks = self._runner.tasks
        return await self._wait_until(lambda: all(task in sparing for task in tasks), deadline)

    async def _wait_until(self, is_so: Callable[[], bool], deadline: Deadline) -> bool:
        while not is_so():
            if (end := deadline()) is not None and end <= monotonic():
                return False
            self._runner.changed.clear()
            await wait_for_event(self._runner.changed, None if end is None else end - monotonic())
        return True

    async def _give_up(self, tasks: list[asyncio.Task[None]]) -> None:
        logger.warning("The grace period is over, so %d will run again elsewhere.", len(tasks))
        for host in self._hosts:
            host.has_given_up = True
        held = {task: self._runner.tasks[task] for task in tasks if task.cancel()}
        await asyncio.wait(tasks, timeout=_TIME_TO_CANCEL)
        left = [each for task, each in held.items() if task.cancelled() or not task.done()]
        by_feed = {f: [each for lane, each in left if lane.feed is f] for f in self._open_feeds()}
        await asyncio.gather(*(acall_io(feed.give_up(its)) for feed, its in by_feed.items()))

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        signals = self._stop_signals if is_main else ()

        def on_signal(number: int) -> None:
            # A second signal ends the process at once; the broker keeps what was unsettled.
            for each in signals:
                signal.signal(each, signal.SIG_DFL)
            self.stop(signal.Signals(number).name)

        previous = {each: signal.getsignal(each) for each in signals}
        for each in signals:
            catch(each, on_signal)
        try:
            yield
        finally:
            for each, handler in previous.items():
                signal.signal(each, handler)
