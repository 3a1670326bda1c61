"""One bus: its middleware stack, and at the end of it either sending or handling."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from messenger.envelope import Envelope, Status, being_handled
from messenger.errors import ConfigurationError, NoHandler
from messenger.events import Event
from messenger.handlers.attempt import Attempt, Deferred
from messenger.handlers.guard import insist
from messenger.handlers.handler import Handler
from messenger.handlers.host import Host
from messenger.handlers.injection import Values
from messenger.handlers.lifecycle import Lifecycle
from messenger.handlers.signals import Release
from messenger.loops import (
    offload_for_caller,
    offload_nowhere,
    run_blocking,
    run_without_loop,
)
from messenger.message import wire_name
from messenger.pipeline import CallNext, Middleware, compose
from messenger.plans import Plan, Send
from messenger.sender import Route, Sender
from messenger.shared.unique import UniqueKeys
from messenger.stamps import DetourStamp, HoldStamp, ListenerStamp, UniqueStamp
from messenger.steps import Amendment, Workflow

logger = logging.getLogger("messenger")

AnyEnvelope = Envelope[Any]

CALLER, _NO_LOOP = Host(offload_for_caller), Host(offload_nowhere)

# How an attempt finds its way through the bus's middleware, which passes only the envelope on.
_attempt: ContextVar[tuple[Attempt, str | None]] = ContextVar("messenger.attempt")


@dataclass(frozen=True)
class BusPolicy:
    middleware: Sequence[Middleware] = ()
    handles: bool = True
    allow_no_handlers: bool = False


class Workflows(Protocol):
    uniques: UniqueKeys

    async def start(self, envelope: AnyEnvelope, bus: Dispatcher, host: Host) -> AnyEnvelope: ...

    async def launch(self, plan: Plan, host: Host) -> Status: ...


@dataclass(frozen=True)
class _Parent:
    """A follow-on that runs inline is part of its parent's attempt, and has its last with it."""

    host: Host
    deferred: Deferred


class _Capture:
    status = Status.AWAITING_COMMIT
    holds_inline = True
    send: Send | None = None

    async def hold(self, plan: Plan) -> None:
        assert isinstance(plan, Send)
        self.send = plan


class Dispatcher:
    def __init__(
        self,
        name: str,
        *,
        policy: BusPolicy,
        handlers: Sequence[Handler],
        sender: Sender,
        given: Values,
        workflows: Workflows,
        lifecycle: Lifecycle,
    ) -> None:
        """`given` is what any handler may ask for."""
        self.name = name
        self.sender = sender
        self._handlers = [h for h in handlers if h.options.bus in (None, name)]
        self._given = given
        self._workflows = workflows
        self._lifecycle = lifecycle
        self._handlers_by_class: dict[tuple[type, str | None], list[Handler]] = {}
        self.follow(policy)

    def follow(self, policy: BusPolicy) -> None:
        self.policy = policy
        self._is_bare = not policy.middleware and not self._lifecycle.watches_sends
        self._async_stack = compose(policy.middleware, partial(self._deliver, blocking=False))
        self._blocking_stack = compose(policy.middleware, partial(self._deliver, blocking=True))
        self._worker_stack = compose(policy.middleware, self._handle_received)

    def dispatch(self, envelope: AnyEnvelope) -> AnyEnvelope:
        if envelope.status is Status.SKIPPED:
            return envelope
        if self._is_plain(envelope):
            route = self.sender.route(envelope)
            if not route.runs_inline:
                return self.sender.send_blocking(envelope, route)
            handlers = self.handlers_for(type(envelope.message), route.sync_transport)
            if not (route.is_deferred or any(handler.needs_loop for handler in handlers)):
                return self._dispatch_without_loop(envelope)
        return run_blocking(self._dispatch(self._blocking_stack, envelope))

    def start(self, envelope: AnyEnvelope, parent: _Parent | None = None) -> Awaitable[AnyEnvelope]:
        """Dispatch on the running loop. With no middleware, the send is under way on return."""
        if envelope.status is Status.SKIPPED:
            return _same(envelope)
        if self._is_plain(envelope) and not (route := self.sender.route(envelope)).runs_inline:
            return self.sender.start_send(envelope, route)
        return self._dispatch(self._async_stack, envelope, parent)

    async def plan(self, envelope: AnyEnvelope) -> Send | None:
        """Take it through the middleware, short of sending. None if a middleware drops it."""
        if not self.policy.middleware:
            return self.sender.plan(envelope, self.sender.route(envelope))
        capture = _Capture()
        await self._dispatch(self._async_stack, envelope.with_stamps(HoldStamp(holder=capture)))
        return capture.send

    async def work(self, envelope: AnyEnvelope, attempt: Attempt, transport: str | None) -> None:
        """Handle a message that came from `transport`. How it went is left in `attempt`."""
        if self.policy.middleware:
            await self._run_stack(self._worker_stack, envelope, attempt, transport)
        else:
            await self._run_handlers(envelope, attempt, transport)
        if attempt.has_more_to_do:
            await self._follow_on(attempt)

    async def notify(self, envelope: AnyEnvelope, attempt: Attempt) -> None:
        """Run an event's listeners, with none of the bus's middleware."""
        await attempt.run(self.handlers_for(type(envelope.message)), envelope, self._given)
        await self._follow_on(attempt)

    async def run_on_failure(
        self, handler: Handler, envelope: AnyEnvelope, attempt: Attempt
    ) -> None:
        token = being_handled.set(envelope)
        try:
            for deferred in attempt.deferred.get(handler, ()):
                await deferred()
            error = attempt.errors[handler]
            for sent in await handler.run_on_failure(envelope, error, self._given, attempt.host):
                await self.start(sent)
        except BaseException as error:
            if not (attempt.in_worker or isinstance(error, Exception)):
                raise
            # A worker logs the message's own failure as the one error.
            log = logger.warning if attempt.in_worker else logger.error
            log("on_failure of %s failed for %s", handler.name, envelope.id, exc_info=True)
        finally:
            being_handled.reset(token)

    def handlers_of(self, envelope: AnyEnvelope, transport: str | None) -> list[Handler]:
        if envelope.stamps and (listener := envelope.last(ListenerStamp)):
            return [
                h for h in self.handlers_for(type(envelope.message)) if h.name == listener.handler
            ]
        return self.handlers_for(type(envelope.message), transport)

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

    def _is_plain(self, envelope: AnyEnvelope) -> bool:
        is_special = isinstance(envelope.message, Workflow) or (
            envelope.stamps and envelope.last(DetourStamp)
        )
        return self._is_bare and not is_special

    def _dispatch_without_loop(self, envelope: AnyEnvelope) -> AnyEnvelope:
        attempt = Attempt(_NO_LOOP)
        envelope = run_without_loop(self._run_stack(self._blocking_stack, envelope, attempt))
        attempt.host = CALLER
        if attempt.errors or attempt.has_more_to_do:
            run_blocking(self._conclude(envelope, attempt))
        return envelope

    async def _dispatch(
        self, stack: CallNext, envelope: AnyEnvelope, parent: _Parent | None = None
    ) -> AnyEnvelope:
        attempt = Attempt(parent.host if parent else CALLER)
        if isinstance(envelope.message, Workflow):
            return await self._workflows.start(envelope, self, attempt.host)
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
        await self._follow_on(attempt)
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
            handlers = self.handlers_of(envelope, origin) if origin else ()
            attempt.note_from_middleware(error, handlers)
        finally:
            _attempt.reset(token)
        if isinstance(envelope, Envelope) and envelope.status is Status.PENDING:
            return envelope.with_status(Status.SKIPPED)
        return envelope

    async def _deliver(self, envelope: AnyEnvelope, blocking: bool) -> AnyEnvelope:
        route = self.sender.route(envelope)
        if envelope.stamps and (hold := envelope.last(HoldStamp)):
            held = route if hold.holder.holds_inline else Route(route.links)
            if route.links or hold.holder.holds_inline:
                await hold.holder.hold(self.sender.plan(envelope, held))
                envelope = envelope.with_status(hold.holder.status)
                if held.runs_inline or not route.runs_inline:
                    return envelope
                return await self._handle_here(envelope.without(UniqueStamp), route)
            if route.is_deferred:
                return await self._handle_here(envelope, route)
        if envelope.stamps and envelope.last(UniqueStamp):
            return await self._deliver_unique(envelope, route)
        if route.links:
            if blocking:
                envelope = self.sender.send_blocking(envelope, route)
            else:
                envelope = await self.sender.start_send(envelope, route)
            if self._lifecycle.watches_sends:
                message, host = envelope.message, _attempt.get()[0].host
                name = wire_name(type(message))
                await self._lifecycle.sent(envelope.id, name, message, route.links, host)
        return await self._handle_here(envelope, route)

    async def _handle_here(self, envelope: AnyEnvelope, route: Route) -> AnyEnvelope:
        if route.is_deferred and (hold := envelope.last(HoldStamp)):  # A rollback must drop it.
            await hold.holder.hold(self.sender.plan(envelope, replace(route, links=())))
            return envelope.with_status(hold.holder.status)
        if route.waits_for_response:
            send = self.sender.plan(envelope, replace(route, links=()))
            return envelope.with_status(await self._workflows.launch(send, CALLER))
        return await self._handle(envelope, route.sync_transport) if route.runs_inline else envelope

    async def _deliver_unique(self, envelope: AnyEnvelope, route: Route) -> AnyEnvelope:
        send, host = self.sender.plan(envelope, route), _attempt.get()[0].host
        if route.links:
            if (status := await self._workflows.launch(send, host)) is Status.DUPLICATE:
                return envelope.with_status(status)
            envelope = envelope.with_status(status, route.sent_stamps)
            return await self._handle_here(envelope.without(UniqueStamp), route)
        if route.waits_for_response:
            return await self._handle_here(envelope, route)
        uniques = self._workflows.uniques
        assert send.unique is not None
        if not await uniques.claim(send.unique, send.id, resuming=host.home is not None):
            return envelope.with_status(Status.DUPLICATE)
        try:
            return await self._handle(envelope, route.sync_transport)
        finally:
            await insist(host, partial(uniques.free, send.unique.key, send.id))

    async def _follow_on(self, attempt: Attempt) -> None:
        """Send the follow-ons. One that cannot be sent fails the handler that asked for it."""
        for handler, run in attempt.successes.items():
            if not run.follow_ons:
                continue
            parent = _Parent(attempt.host, attempt.deferred.setdefault(handler, []))
            try:
                amendments = []
                for result in await self.dispatch_all(run.follow_ons, parent):
                    if isinstance(result, Exception):
                        raise result
                    if isinstance(result.message, Amendment):
                        amendments.append(result.message)
                attempt.amendments += tuple(amendments)
            except BaseException as error:
                attempt.note(handler, error)
        await attempt.end_runs()

    async def dispatch_all(
        self, envelopes: Sequence[AnyEnvelope], parent: _Parent | None = None
    ) -> list[AnyEnvelope | Exception]:
        """Dispatch in order, with the sends overlapping. Gives each one's envelope or error."""
        started: list[Awaitable[AnyEnvelope] | Exception] = []
        for envelope in envelopes:
            try:
                pending = self.start(envelope, parent)
                overlaps = not self._is_plain(envelope) and self._only_sends(envelope)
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

    def _only_sends(self, envelope: AnyEnvelope) -> bool:
        is_in_turn = isinstance(envelope.message, Workflow) or envelope.last(HoldStamp)
        return not is_in_turn and self.sender.is_routed(envelope)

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
        if self.policy.handles and (handlers := self.handlers_of(envelope, transport)):
            await attempt.run(handlers, envelope, self._given)
        elif listener := envelope.last(ListenerStamp):
            attempt.errors[None] = NoHandler(
                f"It is for the handler {listener.handler}, which this worker does not have. "
                "If that has moved, give it its old path with @handler(name=...)."
            )
        elif not (self.policy.allow_no_handlers or issubclass(message_class, Event)):
            advice = "" if transport else ", or route it to a transport"
            attempt.errors[None] = NoHandler(
                f"No handler takes {wire_name(message_class)} on the bus {self.name!r}. Mark one "
                f"with @handler and list its module under `handlers`{advice}."
            )


async def _same(envelope: AnyEnvelope) -> AnyEnvelope:
    return envelope
