"""Reading a handler's `middleware=[...]`, where context managers may stand beside middleware."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from messenger.envelope import Envelope
from messenger.handlers.enclosure import Enclosure
from messenger.handlers.guard import Check, Guard, Site, current_run
from messenger.handlers.injection import ManagerFactory
from messenger.pipeline import CallNext, Middleware, accepts, as_middleware, is_async


def split_stack(
    stack: tuple[Any, ...], site: Site
) -> tuple[list[Middleware], list[ManagerFactory | Enclosure]]:
    """Middleware runs on the loop; blocking context managers run inside it, with the handler."""
    middleware: list[Middleware] = []
    managers: list[ManagerFactory | Enclosure] = []
    for item in stack:
        if guard := Guard.of(item):
            middleware.append(_guarding(guard.bind(site)))
        elif enclosure := Enclosure.of(item):
            managers = [*(m for m in managers if not isinstance(m, Enclosure)), enclosure]
        elif (factory := _manager_factory(item)) is None:
            middleware.append(as_middleware(item))
        elif _is_async_manager(item):
            middleware.append(_entering(factory))
        else:
            managers.append(factory)
    return middleware, managers


def _guarding(check: Check) -> Middleware:
    return lambda envelope, call_next: check(envelope, call_next, current_run.get())


def _manager_factory(item: Any) -> Callable[[], Any] | None:
    if isinstance(item, type):
        return item if hasattr(item, "__enter__") or hasattr(item, "__aenter__") else None
    if hasattr(item, "gen") and hasattr(item, "func"):
        # What @contextmanager returns can be entered only once, so make it anew for each call.
        decorate = asynccontextmanager if _is_async_manager(item) else contextmanager
        return partial(decorate(item.func), *item.args, **item.kwds)
    if hasattr(item, "__enter__") or hasattr(item, "__aenter__"):
        return lambda: item
    return item if callable(item) and not is_async(item) and accepts(item, 0) else None


def _is_async_manager(item: Any) -> bool:
    if hasattr(item, "__aenter__"):
        return not hasattr(item, "__enter__")
    return callable(item) and inspect.isasyncgenfunction(inspect.unwrap(item))


def _entering(factory: Callable[[], AbstractAsyncContextManager[Any]]) -> Middleware:
    async def middleware(envelope: Envelope[Any], call_next: CallNext) -> Envelope[Any]:
        async with factory():
            return await call_next(envelope)
        return envelope  # The manager suppressed an error.

    return middleware
