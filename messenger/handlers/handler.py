"""One handler, ready to call: its messages, its middleware and its providers worked out."""

import inspect
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from types import UnionType
from typing import Annotated, Any

from messenger.envelope import Envelope, Status, being_handled
from messenger.errors import ConfigurationError
from messenger.events import LifecycleEvent
from messenger.handlers.context import Context
from messenger.handlers.decorators import HandlerOptions
from messenger.handlers.enclosure import Subject
from messenger.handlers.guard import Run, Site, current_run
from messenger.handlers.host import Host
from messenger.handlers.injection import Call, Injector, Values, resolve_annotation
from messenger.handlers.stack import split_stack
from messenger.hints import signature_of, unaliased
from messenger.message import import_path
from messenger.pipeline import compose, name_of
from messenger.stamps import HandledStamp, ListenerStamp, LocalStamp
from messenger.threads import Answer

_DEFAULT_SIZE, _DEFAULT_WAIT = 100, 0.1
_LONGEST_LIST = 10_000


class Handler:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        options: HandlerOptions,
        injector: Injector,
        site: Site,
        subscriber: type | None = None,
    ) -> None:
        self.name = name
        self.digest = blake2b(name.encode(), digest_size=6).hexdigest()
        self.options = options
        self.owner = getattr(function, "__self__", None)
        self.retry = options.retry and options.retry.resolved()
        self.message_classes, self._takes_list = _message_classes(function, skip=bool(subscriber))
        is_lifecycle = any(issubclass(each, LifecycleEvent) for each in self.message_classes)
        if is_lifecycle and options.queue_on:
            raise ConfigurationError(f"{name} hears events that stay in the process: drop queue_on")
        site = replace(site, handler=name, message_classes=self.message_classes)
        stack = options.middleware if is_lifecycle else (*site.shared, *options.middleware)
        middleware, managers = split_stack(stack, site)
        self._stack = compose(middleware, self._innermost) if middleware else None
        discards = options.on_missing == "discard"
        subject = Subject(name, self.message_classes, self._takes_list, discards)
        self._call = Call(
            function,
            injector,
            positional=1,
            managers=managers,
            subscriber=subscriber,
            subject=subject,
        )
        if self._takes_list and self._call.needs(Context):
            raise ConfigurationError(
                f"{name} takes many messages, and a Context is about one. To dispatch, take a Bus"
            )
        if not self._takes_list and (options.size, options.wait) != (None, None):
            raise ConfigurationError(f"{name} has a size or a wait, so it has to take a list")
        if options.size is not None and not 1 <= options.size <= _LONGEST_LIST:
            raise ConfigurationError(f"the size of {name} must be from 1 to {_LONGEST_LIST:,}")
        self._takes_context = self._call.needs(Context)
        self._on_failure: Call | None = None
        if options.on_failure:
            self._on_failure_arguments = _message_and_error(options.on_failure, injector)
            self._on_failure = Call(
                options.on_failure, injector, positional=self._on_failure_arguments
            )
        self.needs_loop = bool(middleware or self._on_failure) or self._call.needs_loop

    def distance_to(self, message_class: type) -> int | None:
        """How far up the class's bases this handler's annotation is. None if it is not there."""
        bases = message_class.__mro__
        if LifecycleEvent in bases:
            bases = bases[: bases.index(LifecycleEvent) + 1]
        for distance, base in enumerate(bases):
            if base in self.message_classes:
                return distance
            # A script that is also imported by name defines each of its classes twice.
            if base.__module__ == "__main__" and import_path(base) in map(
                import_path, self.message_classes
            ):
                return distance
        return None

    def run(self, envelope: Envelope[Any], run: Run) -> Awaitable[None]:
        """How it went is left in `run`."""
        return (
            self._invoke(envelope, run) if self._stack is None else self._run_stack(envelope, run)
        )

    def queued_copy(self, envelope: Envelope[Any]) -> list[Envelope[Any]]:
        """The follow-on by which a handler with `queue_on` runs later."""
        stamps = [s for s in envelope.stamps if not isinstance(s, LocalStamp)]
        context = Context(envelope, self.name)
        context.dispatch(
            envelope.message,
            transport=self.options.queue_on,
            stamps=[*stamps, ListenerStamp(handler=self.name)],
        )
        return context.close()

    async def run_on_failure(
        self, envelope: Envelope[Any], error: BaseException, given: Values, host: Host
    ) -> Sequence[Envelope[Any]]:
        """Call `on_failure`, if there is one, and give what it dispatched."""
        if self._on_failure is None:
            return []
        context = Context(envelope, f"{self.name}:on_failure")
        args = (envelope.message, error)[: self._on_failure_arguments]
        await self._timed(self._on_failure, args, {**given, Context: context}, host)
        return context.close()

    async def _run_stack(self, envelope: Envelope[Any], run: Run) -> None:
        assert self._stack is not None
        token = current_run.set(run)
        try:
            returned = await self._stack(envelope)
        finally:
            current_run.reset(token)
        if isinstance(returned, Envelope) and (stamp := returned.last(HandledStamp)):
            run.result = stamp.result

    async def _innermost(self, envelope: Envelope[Any]) -> Envelope[Any]:
        await self._invoke(envelope, run := current_run.get())
        stamp = HandledStamp(handler=self.name, result=run.result)
        return envelope.with_status(Status.HANDLED, (stamp,))

    async def _invoke(self, envelope: Envelope[Any], run: Run) -> None:
        given, host = run.given, run.host
        if self._takes_list:
            size, wait = self.options.size or _DEFAULT_SIZE, self.options.wait
            wait = _DEFAULT_WAIT if wait is None else wait
            run_list = partial(self._run_list, given, host)
            await host.gather(self.name, size, wait, envelope.message, run_list)
        elif self._takes_context:
            context = Context(envelope, self.name)
            values = {**given, Context: context}
            try:
                run.result = await self._timed(self._call, (envelope.message,), values, host)
            finally:
                follow_ons = context.close()
            run.follow_ons = follow_ons
        else:
            run.result = await self._timed(self._call, (envelope.message,), {**given}, host)

    async def _run_list(self, given: Values, host: Host, messages: list[Any]) -> list[Answer]:
        being_handled.set(None)  # No one of them is the cause of what it dispatches.
        errors = await self._timed(self._call, (list(messages),), {**given}, host)
        errors = {} if errors is None else errors
        places = range(len(messages))
        if not isinstance(errors, Mapping) or not all(
            place in places and isinstance(error, Exception) for place, error in errors.items()
        ):
            raise TypeError(
                f"{self.name} must return None, or a dict from the position of each message that "
                "failed to its exception."
            )
        return [(None, errors.get(place)) for place in places]

    def _timed(
        self, call: Call, args: tuple[Any, ...], values: Values, host: Host
    ) -> Awaitable[Any]:
        if (seconds := self.options.timeout or host.timeout) is None:
            return call(args, values, host.offload)
        if call.is_async:
            return host.within(self.name, seconds, _awaited(call, args, values, host.offload))
        return call(args, values, partial(host.offload_within, self.name, seconds))


async def _awaited(call: Call, *arguments: Any) -> Any:
    return await call(*arguments)


def _message_classes(function: Callable[..., Any], skip: int) -> tuple[tuple[type, ...], bool]:
    """And whether it takes a list of them."""
    name = name_of(function)
    bare = inspect.unwrap(function)
    if inspect.isgeneratorfunction(bare) or inspect.isasyncgenfunction(bare):
        raise ConfigurationError(f"the handler {name} yields, so calling it would run nothing")
    parameters = list(signature_of(function).parameters.values())[skip:]
    if not parameters or parameters[0].annotation is inspect.Parameter.empty:
        raise ConfigurationError(
            f"the handler {name} does not say which messages it takes. "
            "Annotate its first parameter, as in `message: SendReceipt`"
        )
    annotation = resolve_annotation(function, parameters[0].annotation)
    takes_list = typing.get_origin(annotation) in (list, Sequence)
    classes = _members(typing.get_args(annotation)[0] if takes_list else annotation)
    for member in classes:
        is_class = isinstance(member, type) and member not in (Context, Envelope)
        if not is_class or (member.__module__ == "builtins" and member is not object):
            raise ConfigurationError(
                f"the first parameter of {name} must be a message class, a base class, a union "
                f"or a list of them, not {member.__name__ if isinstance(member, type) else member}"
            )
    return classes, takes_list


def _members(annotation: Any) -> tuple[Any, ...]:
    origin = typing.get_origin(annotation := unaliased(annotation))
    if origin is Annotated:
        return _members(typing.get_args(annotation)[0])
    if origin is UnionType:
        return tuple(m for option in typing.get_args(annotation) for m in _members(option))
    return (object,) if annotation is Any else (annotation,)


def _message_and_error(on_failure: Callable[..., Any], injector: Injector) -> int:
    """How many of `(message, error)` it takes."""
    parameters = list(signature_of(on_failure).parameters.values())[:2]
    if len(parameters) == 2 and injector.provides(on_failure, parameters[1]):
        return 1
    return len(parameters)
