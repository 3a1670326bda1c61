"""One bus: its middleware stack, and at the end of it either sending or handling."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from messenger.envelope import Envelope, Status
from messenger.errors import ConfigurationError, NoHandler
from messenger.handlers.attempt import Attempt, Deferred
from messenger.handlers.handler import Handler
from messenger.handlers.host import Host
from messenger.handlers.injection import Values
from messenger.handlers.signals import Release
from messenger.loops import (
    offload_for_caller,
    offload_nowhere,
    run_blocking,
    run_without_loop,
)
from messenger.message import wire_name
from messenger.pipeline import CallNext, Middleware, compose
from messenger.sender import Sender

logger = logging.getLogger("messenger")

AnyEnvelope = Envelope[Any]

_CALLER, _NO_LOOP = Host(offload_for_caller), Host(offload_nowhere)

# How an attempt finds its way through the bus's middleware, which passes only the envelope on.
_attempt: ContextVar[tuple[Attempt, str | None]] = ContextVar("messenger.attempt")


@dataclass(frozen=True)
class BusPolicy:
    middleware: Sequence[Middleware] = ()
    handles: bool = True
    allow_no_handlers: bool = False


@dataclass(frozen=True)
class _Parent:
    """A follow-on that runs inline is part of its parent's attempt, and has its last with it."""

    host: Host
    deferred: Deferred


class Dispatcher:
    def __init__(
        self,
        name: str,
        *,
        policy: BusPolicy,
        handlers: Sequence[Handler],
        sender: Sender,
        given: Values,
    ) -> None:
        """`given` is what any handler may ask for."""
        self.name = name
        self.policy = policy
        self.sender = sender
        self._handlers = [h for h in handlers if h.options.bus in (None, name)]
        self._given = given
        self._handlers_by_class: dict[tuple[type, str | None], list[Handler]] = {}
        self._async_stack = compose(policy.middleware, self._deliver)
        self._blocking_stack = compose(policy.middleware, self._deliver_blocking)
        self._worker_stack = compose(policy.middleware, self._handle_received)

    def dispatch(self, envelope: AnyEnvelope) -> AnyEnvelope:
        if envelope.status is Status.SKIPPED:
            return envelope
        if not self.policy.middleware:
            route = self.sender.route(envelope)
            if not route.runs_inline:
                return self.sender.send_blocking(envelope, route)
            handlers = self.handlers_for(type(envelope.message), route.sync_transport)
            if not any(handler.needs_loop for handler in handlers):
                return self._dispatch_without_loop(envelope)
        return run_blocking(self._dispatch(self._blocking_stack, envelope))

    def start(self, envelope: AnyEnvelope, parent: _Parent | None = None) -> Awaitable[AnyEnvelope]:
        """Dispatch on the running loop. With no middleware, the send is under way on return."""
        if envelope.status is Status.SKIPPED:
            return _same(envelope)
        if not self.policy.middleware and not (route := self.sender.route(envelope)).runs_inline:
            return self.sender.start_send(envelope, route)
        return self._dispatch(self._async_stack, envelope, parent)

    async def work(self, envelope: AnyEnvelope, attempt: Attempt, transport: str) -> None:
        """Handle a message that came from `transport`. How it went is left in `attempt`."""
        if self.policy.middleware:
            await self._run_stack(self._worker_stack, envelope, attempt, transport)
        else:
            await self._run_handlers(envelope, attempt, transport)
        await self._send_follow_ons(attempt)

    async def run_on_failure(
        self, handler: Handler, envelope: AnyEnvelope, attempt: Attempt
    ) -> None:
        try:
            for deferred in attempt.deferred.get(handler, ()):
                await deferred()
            error = attempt.errors[handler]
            for sent in await handler.run_on_failure(envelope, error, self._given, attempt.host):
                await self.start(sent)
        except BaseException as error:
            if not (attempt.in_worker or isinstance(error, Exception)):
                raise
            logger.exception("on_failure of %s failed for %s", handler.name, envelope.id)

    def handlers_for(self, message_class: type, transport: str | None = None) -> list[Handler]:
        """By priority, then the most specific first, then as they were found."""
        if (found := self._handlers_by_class.get((message_class, transport))) is None:
            ranks = {
                handler: (-handler.options.priority, distance)
                for handler in self._handlers
                if (distance := handler.distance_to(message_class)) is not None
                and (transport is None or handler.options.from_transport in (None, transport))
            }
            found = sorted(ranks, key=ranks.__getitem__)
            self._handlers_by_class[message_class, transport] = found
        return found

    def _dispatch_without_loop(self, envelope: AnyEnvelope) -> AnyEnvelope:
        attempt = Attempt(_NO_LOOP)
        envelope = run_without_loop(self._run_stack(self._blocking_stack, envelope, attempt))
        attempt.host = _CALLER
        if attempt.errors or any(success.follow_ons for success in attempt.successes.values()):
            run_blocking(self._conclude(envelope, attempt))
        return envelope

    async def _dispatch(
        self, stack: CallNext, envelope: AnyEnvelope, parent: _Parent | None = None
    ) -> AnyEnvelope:
        attempt = Attempt(parent.host if parent else _CALLER)
        envelope = await self._run_stack(stack, envelope, attempt)
        if not isinstance(envelope, Envelope):
            raise ConfigurationError(
                f"A middleware of the bus {self.name!r} did not return the envelope. "
                "End it with `return await call_next(envelope)`."
            )
        await self._conclude(envelope, attempt, parent)
        return envelope

    async def _conclude(
        self, envelope: AnyEnvelope, attempt: Attempt, parent: _Parent | None = None
    ) -> None:
        await self._send_follow_ons(attempt)
        for handler, error in attempt.errors.items():
            if handler is None or isinstance(error, Release):
                continue
            if parent:
                parent.deferred.append(partial(self.run_on_failure, handler, envelope, attempt))
            else:
                await self.run_on_failure(handler, envelope, attempt)
        attempt.raise_errors()

    async def _run_stack(
        self, stack: CallNext, envelope: AnyEnvelope, attempt: Attempt, origin: str | None = None
    ) -> AnyEnvelope:
        token = _attempt.set((attempt, origin))
        try:
            envelope = await stack(envelope)
            attempt.errors.clear()  # If there were any, a middleware has dealt with them.
        except BaseException as error:
            handlers = self.handlers_for(type(envelope.message), origin) if origin else ()
            attempt.note_from_middleware(error, handlers)
        finally:
            _attempt.reset(token)
        if isinstance(envelope, Envelope) and envelope.status is Status.PENDING:
            return envelope.with_status(Status.SKIPPED)
        return envelope

    async def _deliver(self, envelope: AnyEnvelope) -> AnyEnvelope:
        route = self.sender.route(envelope)
        if route.links:
            envelope = await self.sender.start_send(envelope, route)
        return await self._handle(envelope, route.sync_transport) if route.runs_inline else envelope

    async def _deliver_blocking(self, envelope: AnyEnvelope) -> AnyEnvelope:
        route = self.sender.route(envelope)
        if route.links:
            envelope = self.sender.send_blocking(envelope, route)
        return await self._handle(envelope, route.sync_transport) if route.runs_inline else envelope

    async def _send_follow_ons(self, attempt: Attempt) -> None:
        """One that cannot be sent fails the handler that asked for it."""
        for handler, success in attempt.successes.items():
            if not success.follow_ons:
                continue
            parent = _Parent(attempt.host, attempt.deferred.setdefault(handler, []))
            try:
                for result in await self.dispatch_all(success.follow_ons, parent):
                    if isinstance(result, Exception):
                        raise result
            except BaseException as error:
                attempt.note(handler, error)

    async def dispatch_all(
        self, envelopes: Sequence[AnyEnvelope], parent: _Parent | None = None
    ) -> list[AnyEnvelope | Exception]:
        """Dispatch in order, with the sends overlapping. Gives each one's envelope or error."""
        started: list[Awaitable[AnyEnvelope] | Exception] = []
        for envelope in envelopes:
            try:
                pending = self.start(envelope, parent)
                overlaps = self.policy.middleware and self.sender.is_routed(envelope)
                started.append(asyncio.ensure_future(pending) if overlaps else pending)
            except Exception as error:
                started.append(error)
        results: list[AnyEnvelope | Exception] = []
        for item in started:
            try:
                results.append(item if isinstance(item, Exception) else await item)
            except Exception as error:
                results.append(error)
        return results

    async def _handle_received(self, envelope: AnyEnvelope) -> AnyEnvelope:
        return await self._handle(envelope, _attempt.get()[1])

    async def _handle(self, envelope: AnyEnvelope, transport: str | None) -> AnyEnvelope:
        attempt, _ = _attempt.get()
        await self._run_handlers(envelope, attempt, transport)
        attempt.raise_errors()
        return attempt.stamped(envelope)

    async def _run_handlers(
        self, envelope: AnyEnvelope, attempt: Attempt, transport: str | None
    ) -> None:
        message_class = type(envelope.message)
        if self.policy.handles and (handlers := self.handlers_for(message_class, transport)):
            await attempt.run(handlers, envelope, self._given)
        elif not self.policy.allow_no_handlers:
            advice = "" if transport else ", or route it to a transport"
            attempt.errors[None] = NoHandler(
                f"No handler takes {wire_name(message_class)} on the bus {self.name!r}. Mark one "
                f"with @handler and list its module under `handlers`{advice}."
            )


async def _same(envelope: AnyEnvelope) -> AnyEnvelope:
    return envelope
