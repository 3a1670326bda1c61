"""One run of a message's handlers, and how it went for each."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from messenger.envelope import Envelope, Status
from messenger.errors import HandlerFailed
from messenger.handlers.handler import Handler, Success
from messenger.handlers.host import Host
from messenger.handlers.injection import Values
from messenger.handlers.signals import Discard
from messenger.stamps import HandledStamp
from messenger.threads import answer_of_coroutine, unwrap

Deferred = list[Callable[[], Awaitable[None]]]


class Attempt:
    __slots__ = (
        "deferred",
        "discarded",
        "errors",
        "host",
        "in_worker",
        "raised",
        "skip",
        "successes",
    )

    def __init__(
        self, host: Host, *, in_worker: bool = False, skip: frozenset[str] = frozenset()
    ) -> None:
        self.host = host
        self.in_worker = in_worker
        self.skip = skip
        self.successes: dict[Handler, Success] = {}
        self.discarded = False
        # The key None stands for a failure outside any handler, such as a bus's middleware.
        self.errors: dict[Handler | None, BaseException] = {}
        self.raised: BaseException | None = None
        self.deferred: dict[Handler, Deferred] = {}
        """The `on_failure` calls of follow-ons that failed inline, by their parent handler."""

    async def run(
        self, handlers: Sequence[Handler], envelope: Envelope[Any], given: Values
    ) -> None:
        """Run each handler that has yet to succeed, whatever the others raise."""
        self.errors.clear()
        # A worker gives each message a task, which is fresh enough for a lone handler.
        shares_context = len(handlers) > 1 or not self.in_worker
        for handler in handlers:
            if handler.digest in self.skip or handler in self.successes:
                continue
            call = handler.run(envelope, given, self.host)
            try:
                if shares_context and handler.needs_loop:
                    answer = await asyncio.create_task(answer_of_coroutine(call))
                    self.successes[handler] = unwrap(answer)
                else:
                    self.successes[handler] = await call
            except Discard:
                self.discarded = True
            except BaseException as error:
                self.note(handler, error)

    def note(self, handler: Handler | None, error: BaseException) -> None:
        """A worker outlives whatever a handler raises. A caller keeps its Ctrl-C and cancel."""
        is_ours = self.host.has_given_up and isinstance(error, asyncio.CancelledError)
        if is_ours or not (self.in_worker or isinstance(error, Exception)):
            raise error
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
    def was_dropped(self) -> bool:
        return self.discarded and not self.successes

    def stamped(self, envelope: Envelope[Any]) -> Envelope[Any]:
        stamps = tuple(
            HandledStamp(handler=handler.name, result=success.result)
            for handler, success in self.successes.items()
        )
        return envelope.with_status(Status.SKIPPED if self.was_dropped else Status.HANDLED, stamps)
