"""One run of a message's handlers, and how it went for each."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from messenger.envelope import Envelope, Status, being_handled
from messenger.errors import HandlerFailed, HandlerOverran, StoreUnavailable
from messenger.events import Event
from messenger.handlers.guard import Run
from messenger.handlers.handler import Handler
from messenger.handlers.host import Host
from messenger.handlers.injection import Values
from messenger.handlers.signals import Discard, Release, release_for
from messenger.stamps import HandledStamp, ListenerStamp
from messenger.steps import Amendment
from messenger.threads import answer_of_coroutine, unwrap

Deferred = list[Callable[[], Awaitable[None]]]


class Attempt:
    discarded = False
    raised: BaseException | None = None
    amendments: tuple[Amendment, ...] = ()
    """To the message's chain, by the handlers that succeeded."""

    def __init__(
        self,
        host: Host,
        *,
        in_worker: bool = False,
        outlives_errors: bool = False,
        skip: frozenset[str] = frozenset(),
    ) -> None:
        self.host = host
        self.in_worker = in_worker
        self.outlives_errors = in_worker or outlives_errors
        self.skip = skip
        self.runs: list[tuple[Handler, Run]] = []
        self.successes: dict[Handler, Run] = {}
        # The key None stands for a failure outside any handler, such as a bus's middleware.
        self.errors: dict[Handler | None, BaseException] = {}
        self.deferred: dict[Handler, Deferred] = {}
        """The `on_failure` calls of follow-ons that failed inline, by their parent handler."""

    async def run(
        self, handlers: Sequence[Handler], envelope: Envelope[Any], given: Values
    ) -> None:
        """Run each handler that has yet to succeed, whatever the others raise."""
        self.errors.clear()
        if self.runs:  # A middleware is trying again.
            await self.end_runs(only_failed=True)
        # A worker gives each message a task, which is fresh enough for a lone handler.
        shares_context = len(handlers) > 1 or not self.in_worker
        token = being_handled.set(envelope)
        try:
            for handler in handlers:
                if handler.digest in self.skip or handler in self.successes:
                    continue
                if self.errors and any(isinstance(e, HandlerOverran) for e in self.errors.values()):
                    self.errors[handler] = Release()  # The process is about to end.
                    continue
                self.runs.append((handler, run := Run(given, self.host, self.in_worker)))
                try:
                    if handler.options.queue_on and not envelope.last(ListenerStamp):
                        run.follow_ons = handler.queued_copy(envelope)
                    elif shares_context and handler.needs_loop:
                        call = answer_of_coroutine(handler.run(envelope, run))
                        unwrap(await asyncio.create_task(call))
                    else:
                        await handler.run(envelope, run)
                    self.successes[handler] = run
                except Discard:
                    self.discarded = True
                except BaseException as error:
                    self.note(handler, error)
                if run.result is False and isinstance(envelope.message, Event):
                    break
        finally:
            being_handled.reset(token)

    async def end_runs(self, *, only_failed: bool = False) -> None:
        """Tell the guards whose work counts as done. Only for once the follow-ons are sent."""
        try:
            for handler, run in self.runs:
                is_done = self.successes.get(handler) is run and handler not in self.errors
                if run.endings and not (only_failed and is_done):
                    endings, run.endings = run.endings, ()
                    for ending in endings:
                        await ending(is_done)
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """No ending will come, and this process must not renew the locks for ever."""
        for _, run in self.runs:
            for lock in run.locks:
                lock.let_expire()

    def note(self, handler: Handler | None, error: BaseException) -> None:
        """A worker outlives whatever a handler raises. A caller keeps its Ctrl-C and cancel."""
        is_ours = self.host.has_given_up and isinstance(error, asyncio.CancelledError)
        if is_ours or not (self.outlives_errors or isinstance(error, Exception)):
            self._abandon()
            raise error
        if self.in_worker and isinstance(error, StoreUnavailable):
            error = release_for(error)
        self.errors[handler] = error

    def raise_errors(self) -> None:
        """A lone failure is raised as itself, several as `HandlerFailed`."""
        if len(set(map(id, self.errors.values()))) > 1:
            self.raised = HandlerFailed({h.name: e for h, e in self.errors.items() if h})
        else:
            self.raised = next(iter(self.errors.values()), None)
        if self.raised is not None:
            raise self.raised

    def note_from_middleware(self, error: BaseException, handlers: Sequence[Handler]) -> None:
        """Take in what came out of the bus's stack, which may not be what the handlers raised."""
        if error is self.raised:
            return
        if isinstance(error, Discard):
            self.discarded = True
            self.errors.clear()
            return
        blamed = list(self.errors)
        if not blamed:
            # The stack failed by itself, perhaps at a commit: no handler's work can be trusted.
            self.successes.clear()
            blamed = [handler for handler in handlers if handler.digest not in self.skip]
        for handler in blamed or [None]:
            self.note(handler, error)

    @property
    def has_more_to_do(self) -> bool:
        for _, run in self.runs:  # noqa: SIM110 (this is on every message's path)
            if run.follow_ons or run.endings:
                return True
        return False

    @property
    def was_dropped(self) -> bool:
        return self.discarded and not self.successes

    def stamped(self, envelope: Envelope[Any]) -> Envelope[Any]:
        stamps = tuple(
            HandledStamp(handler=handler.name, result=run.result)
            for handler, run in self.successes.items()
        )
        return envelope.with_status(Status.SKIPPED if self.was_dropped else Status.HANDLED, stamps)
