"""One handler, ready to call: its messages, its middleware and its providers worked out."""

import asyncio
import inspect
import typing
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from hashlib import blake2b
from types import UnionType
from typing import Annotated, Any

from messenger.envelope import Envelope, Status
from messenger.errors import ConfigurationError, HandlerTimeout
from messenger.handlers.context import Context
from messenger.handlers.decorators import HandlerOptions
from messenger.handlers.injection import Call, Injector, Values, resolve_annotation
from messenger.handlers.stack import split_stack
from messenger.loops import Offload
from messenger.message import import_path
from messenger.pipeline import compose, name_of
from messenger.stamps import HandledStamp
from messenger.units import format_duration


@dataclass(slots=True)
class Success:
    result: Any = None
    follow_ons: list[Envelope[Any]] = field(default_factory=list)


# How a call finds its way through the handler's middleware, which passes only the envelope on.
_call: ContextVar[tuple[Values, Offload, Success]] = ContextVar("messenger.call")


class Handler:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        options: HandlerOptions,
        injector: Injector,
        subscriber: type | None = None,
    ) -> None:
        self.name = name
        self.digest = blake2b(name.encode(), digest_size=6).hexdigest()
        self.options = options
        self.retry = options.retry and options.retry.resolved()
        self.message_classes = _message_classes(function, skip=bool(subscriber))
        middleware, managers = split_stack(options.middleware)
        self._stack = compose(middleware, self._innermost) if middleware else None
        self._call = Call(
            function, injector, positional=1, managers=managers, subscriber=subscriber
        )
        if options.timeout is not None and not self._call.is_async:
            raise ConfigurationError(
                f"{name} has a timeout, but a running thread cannot be stopped. "
                "Make it `async def`, or put timeouts on the calls that it makes"
            )
        self._on_failure: Call | None = None
        if options.on_failure:
            self._on_failure_arguments = _message_and_error(options.on_failure, injector)
            self._on_failure = Call(
                options.on_failure, injector, positional=self._on_failure_arguments
            )
        self.needs_loop = bool(middleware or self._on_failure) or self._call.needs_loop

    def distance_to(self, message_class: type) -> int | None:
        """How far up the class's bases this handler's annotation is. None if it is not there."""
        for distance, base in enumerate(message_class.__mro__):
            if base in self.message_classes:
                return distance
            # A script that is also imported by name defines each of its classes twice.
            if base.__module__ == "__main__" and import_path(base) in map(
                import_path, self.message_classes
            ):
                return distance
        return None

    async def run(self, envelope: Envelope[Any], given: Values, offload: Offload) -> Success:
        success = Success()
        if self._stack is None:
            await self._invoke(envelope, given, offload, success)
            return success
        token = _call.set((given, offload, success))
        try:
            returned = await self._stack(envelope)
        finally:
            _call.reset(token)
        if isinstance(returned, Envelope) and (stamp := returned.last(HandledStamp)):
            success.result = stamp.result
        return success

    async def run_on_failure(
        self, envelope: Envelope[Any], error: BaseException, given: Values, offload: Offload
    ) -> list[Envelope[Any]]:
        """Call `on_failure`, if there is one, and give what it dispatched."""
        if self._on_failure is None:
            return []
        context = Context(envelope, f"{self.name}:on_failure")
        args = (envelope.message, error)[: self._on_failure_arguments]
        await self._on_failure(args, {**given, Context: context}, offload)
        return context.close()

    async def _innermost(self, envelope: Envelope[Any]) -> Envelope[Any]:
        given, offload, success = _call.get()
        await self._invoke(envelope, given, offload, success)
        stamp = HandledStamp(handler=self.name, result=success.result)
        return envelope.with_status(Status.HANDLED, (stamp,))

    async def _invoke(
        self, envelope: Envelope[Any], given: Values, offload: Offload, success: Success
    ) -> None:
        context = Context(envelope, self.name)
        call = self._call((envelope.message,), {**given, Context: context}, offload)
        try:
            if self.options.timeout is None:
                success.result = await call
            else:
                success.result = await self._within(self.options.timeout, call)
        finally:
            follow_ons = context.close()
        success.follow_ons = follow_ons

    async def _within(self, seconds: float, call: typing.Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(seconds) as timeout:
                return await call
        except TimeoutError as error:
            if not timeout.expired():
                raise
            raise HandlerTimeout(
                f"{self.name} was still running after {format_duration(seconds)}"
            ) from error.__cause__


def _message_classes(function: Callable[..., Any], skip: int) -> tuple[type, ...]:
    name = name_of(function)
    bare = inspect.unwrap(function)
    if inspect.isgeneratorfunction(bare) or inspect.isasyncgenfunction(bare):
        raise ConfigurationError(f"the handler {name} yields, so calling it would run nothing")
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    if not parameters or parameters[0].annotation is inspect.Parameter.empty:
        raise ConfigurationError(
            f"the handler {name} does not say which messages it takes. "
            "Annotate its first parameter, as in `message: SendReceipt`"
        )
    classes = _members(resolve_annotation(function, parameters[0].annotation))
    for member in classes:
        is_class = isinstance(member, type) and member not in (Context, Envelope)
        if not is_class or (member.__module__ == "builtins" and member is not object):
            raise ConfigurationError(
                f"the first parameter of {name} must be a message class, a base class or a union "
                f"of them, not {member.__name__ if isinstance(member, type) else member}"
            )
    return classes


def _members(annotation: Any) -> tuple[Any, ...]:
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return _members(typing.get_args(annotation)[0])
    if origin in (typing.Union, UnionType):
        return tuple(m for option in typing.get_args(annotation) for m in _members(option))
    if type(annotation).__name__ == "TypeAliasType":
        return _members(annotation.__value__)
    return (object,) if annotation is Any else (annotation,)


def _message_and_error(on_failure: Callable[..., Any], injector: Injector) -> int:
    """How many of `(message, error)` it takes."""
    parameters = list(inspect.signature(on_failure).parameters.values())[:2]
    if len(parameters) == 2 and injector.provides(on_failure, parameters[1]):
        return 1
    return len(parameters)
