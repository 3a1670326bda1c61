"""Middleware: its one shape, and composing a stack of it once."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import CoroutineType
from typing import Any

from messenger.awaits import check_middleware_awaits
from messenger.envelope import Envelope
from messenger.errors import ConfigurationError, describe
from messenger.hints import signature_of
from messenger.message import import_path

CallNext = Callable[[Envelope[object]], Awaitable[Envelope[object]]]
Middleware = Callable[[Envelope[object], CallNext], Awaitable[Envelope[object]]]


def compose(stack: Sequence[Middleware], innermost: CallNext) -> CallNext:
    """The first in the stack sees the envelope first and the result last."""
    call_next = innermost
    for middleware in reversed(stack):
        call_next = _bind(middleware, call_next)
    return call_next


def _bind(middleware: Middleware, call_next: CallNext) -> CallNext:
    async def bound(envelope: Envelope[object]) -> Envelope[object]:
        returned: Any = await middleware(envelope, call_next)
        if type(returned) is CoroutineType:  # Else it would pass for a message skipped on purpose.
            returned.close()
            raise ConfigurationError(
                f"The middleware {name_of(middleware)} did not await what it returned. "
                "End it with `return await call_next(envelope)`."
            )
        return returned  # type: ignore[no-any-return]

    return bound


def is_async(function: object) -> bool:
    """True for `async def`, also behind a decorator, a partial or a `__call__`."""
    if isinstance(function, type) or not callable(function):
        return False
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def as_middleware(candidate: Any) -> Middleware:
    """A function or object of the middleware shape, or a class that builds one with no argument."""
    if isinstance(candidate, type) and inspect.iscoroutinefunction(candidate.__call__):
        candidate = build(candidate)
    if not is_async(candidate) or not accepts(candidate, 2):
        raise ConfigurationError(
            f"{name_of(candidate)} is not a middleware. Write it as "
            "`async def middleware(envelope, call_next)` and return `await call_next(envelope)`"
        )
    check_middleware_awaits(candidate)
    middleware: Middleware = candidate
    return middleware


def build(factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return factory(*args, **kwargs)
    except Exception as error:
        raise ConfigurationError(f"building {name_of(factory)} raised {describe(error)}") from error


def accepts(function: Callable[..., Any], argument_count: int) -> bool:
    try:
        signature_of(function).bind(*[None] * argument_count)
    except TypeError:
        return False
    return True


def name_of(thing: object) -> str:
    if isinstance(thing, partial):
        return name_of(thing.func)
    return import_path(thing if hasattr(thing, "__qualname__") else type(thing))
