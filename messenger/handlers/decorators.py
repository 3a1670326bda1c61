"""`@handler` and `@provider`. They only mark a function; a bus finds the marks later."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import FunctionType, MethodType
from typing import Any, Literal, NoReturn, overload

from messenger.errors import ConfigurationError
from messenger.retry import RetryService, RetryStrategy
from messenger.schema import validate
from messenger.units import to_seconds

_HANDLER_MARK = "__messenger_handler__"
_PROVIDER_MARK = "__messenger_provider__"
_TASK_METHODS = ("delay", "apply_async", "send")  # Celery's and Dramatiq's.


@dataclass(frozen=True)
class HandlerOptions:
    name: str | None
    priority: int
    from_transport: str | None
    bus: str | None
    middleware: tuple[Any, ...]
    retry: RetryStrategy | None
    timeout: float | None
    on_failure: Callable[..., Any] | None
    on_missing: Literal["fail", "discard"]
    queue_on: str | None
    size: int | None
    wait: float | None


@overload
def handler[F: Callable[..., object]](function: F, /) -> F: ...
@overload
def handler[F: Callable[..., object]](
    *,
    name: str | None = None,
    priority: int = 0,
    from_transport: str | None = None,
    bus: str | None = None,
    middleware: Iterable[object] = (),
    retry: RetryStrategy | RetryService | Mapping[str, object] | int | None = None,
    timeout: float | timedelta | None = None,
    on_failure: Callable[..., object] | None = None,
    on_missing: Literal["fail", "discard"] = "fail",
    queue_on: str | None = None,
    size: int | None = None,
    wait: float | timedelta | None = None,
) -> Callable[[F], F]: ...
def handler[F: Callable[..., object]](
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    priority: int = 0,
    from_transport: str | None = None,
    bus: str | None = None,
    middleware: Iterable[object] = (),
    retry: RetryStrategy | RetryService | Mapping[str, object] | int | None = None,
    timeout: float | timedelta | None = None,
    on_failure: Callable[..., object] | None = None,
    on_missing: Literal["fail", "discard"] = "fail",
    queue_on: str | None = None,
    size: int | None = None,
    wait: float | timedelta | None = None,
) -> F | Callable[[F], F]:
    """Mark a function or method as the handler of the messages that its first parameter names.

    name: what a retry remembers it by; by default its import path.
    priority: the higher runs first, among the handlers of one message.
    from_transport: in a worker, take messages from this transport only.
    bus: take messages from this bus only.
    middleware: middleware and context managers to run around this handler alone.
    retry: replaces the transport's strategy; a number is `max_retries`.
    timeout: stop it after this long, which fails the attempt. It replaces the transport's.
    on_failure: called with `(message, error)` once, after the last attempt.
    on_missing: what becomes of a message whose `Ref` names a row that is gone.
    queue_on: run later, as a message of its own on this transport, with its own retries.
    size, wait: a handler of `list[M]` gets up to `size` (100), or what came within `wait` (0.1 s).
    """
    if on_missing not in ("fail", "discard"):
        raise ConfigurationError(f"on_missing is 'fail' or 'discard', not {on_missing!r}.")
    if on_failure is not None and not callable(on_failure):
        raise ConfigurationError("on_failure takes a function of (message, error).")
    if not isinstance(priority, int | float):
        raise ConfigurationError(
            f"priority is a number, and the higher runs first: not {priority!r}."
        )
    options = HandlerOptions(
        name=name,
        priority=priority,
        from_transport=from_transport,
        bus=bus,
        middleware=tuple(middleware) if isinstance(middleware, Iterable) else (middleware,),
        retry=_as_strategy(retry),
        timeout=None if timeout is None else to_seconds(timeout),
        on_failure=on_failure,
        on_missing=on_missing,
        queue_on=queue_on,
        size=size,
        wait=None if wait is None else to_seconds(wait),
    )

    def mark(target: F) -> F:
        plain = _plain(target)
        if not callable(plain) or (isinstance(plain, type) and "__call__" not in dir(plain)):
            raise ConfigurationError(
                "@handler takes keyword arguments only, and marks a function, a method or a class "
                "with __call__. It learns the message from the annotation of the first parameter."
            )
        setattr(plain, _HANDLER_MARK, options)
        for method in _TASK_METHODS if type(plain) is FunctionType else ():
            vars(plain).setdefault(method, _not_a_task)
        return target

    return mark if function is None else mark(function)


def provider[F: Callable[..., object]](function: F) -> F:
    """Mark a function as the source of the type that it returns or yields.

    It is called once for each handler call that needs that type. A generator is resumed, or has
    the handler's error thrown into it, when the handler ends.
    """
    setattr(function, _PROVIDER_MARK, True)
    return function


def handler_options(candidate: object) -> HandlerOptions | None:
    options: HandlerOptions | None = _marks(candidate).get(_HANDLER_MARK)
    return options


def is_provider(candidate: object) -> bool:
    return _PROVIDER_MARK in _marks(candidate)


def _not_a_task(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "A handler is not a task to queue. Dispatch the message that it takes, "
        "as in bus.dispatch(SendReceipt(order_id=7))."
    )


def _marks(candidate: object) -> Mapping[str, Any]:
    # Not getattr(): modules are full of lazy proxies that wake up, or raise, when asked.
    plain = _plain(candidate)
    try:
        marks: Mapping[str, Any] = object.__getattribute__(plain, "__dict__")
    except Exception:
        return {}
    return marks


def _plain(target: Any) -> Any:
    return target.__func__ if type(target) in (staticmethod, classmethod, MethodType) else target


def _as_strategy(retry: object) -> RetryStrategy | None:
    if retry is None or isinstance(retry, RetryStrategy):
        return retry
    if isinstance(retry, int):
        retry = {"max_retries": retry}
    settings = retry if isinstance(retry, Mapping) else {"service": retry}
    return validate(RetryStrategy, settings, "python", ("retry",))
