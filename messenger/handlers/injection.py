"""Filling a function's parameters by their annotations. The plan is made once, at start-up."""

import inspect
import threading
import typing
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from contextvars import copy_context
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from types import CoroutineType, SimpleNamespace, TracebackType, UnionType
from typing import Any

from messenger.awaits import check_awaits
from messenger.errors import ConfigurationError, describe
from messenger.handlers.context import Context
from messenger.handlers.enclosure import AlreadyHandled, Enclosure, Scope, Subject
from messenger.handlers.rows import Rows
from messenger.handlers.signals import Discard, Release, Unrecoverable
from messenger.hints import signature_of, unaliased
from messenger.loops import Offload
from messenger.pipeline import is_async, name_of

Values = dict[object, Any]
Needs = dict[str, object]
ManagerFactory = Callable[[], AbstractContextManager[Any]]

_YIELDING = (Iterator, Iterable, Generator, AsyncIterator, AsyncIterable, AsyncGenerator)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def resolve_annotation(function: Any, annotation: object) -> Any:
    """One at a time, so that a name imported only for type checkers spoils no other."""
    owner = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    try:
        hints = typing.get_type_hints(
            SimpleNamespace(__annotations__={"value": annotation}),
            getattr(owner, "__globals__", {}),
            include_extras=True,
        )
        return unaliased(hints["value"])
    except Exception as error:
        written = getattr(annotation, "__forward_arg__", annotation)
        raise ConfigurationError(
            f"cannot read the annotation {written!r} of {name_of(function)} "
            f"({describe(error)}). Import what it names at the top of the module, "
            "outside `if TYPE_CHECKING`"
        ) from None


@dataclass(frozen=True)
class _Step:
    """Makes one value for one call."""

    key: object
    function: Callable[..., Any]
    needs: Needs
    is_async: bool
    has_cleanup: bool

    def call(self, values: Values) -> Any:
        return self.function(**{name: values[key] for name, key in self.needs.items()})

    def enter(self, values: Values, stack: ExitStack[Any] | AsyncExitStack[Any]) -> None:
        made = self.call(values)
        if self.has_cleanup:
            made = stack.enter_context(_Unsuppressing(made))
        values[self.key] = made

    async def aenter(self, values: Values, stack: AsyncExitStack[Any]) -> None:
        if not self.is_async:
            self.enter(values, stack)
        elif self.has_cleanup:
            values[self.key] = await stack.enter_async_context(_Unsuppressing(self.call(values)))
        else:
            values[self.key] = await self.call(values)


class _Unsuppressing:
    """A provider that rolls back and forgets to re-raise must not turn failure into success."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._manager.__exit__(*error)

    async def __aenter__(self) -> Any:
        return await self._manager.__aenter__()

    async def __aexit__(
        self, *error: type[BaseException] | BaseException | TracebackType | None
    ) -> None:
        await self._manager.__aexit__(*error)


class Injector:
    """Knows where each type comes from. `given` are those that every call is handed."""

    def __init__(
        self,
        providers: Iterable[Callable[..., Any]],
        given: Values,
        around: Iterable[ManagerFactory] = (),
    ) -> None:
        self.around = tuple(around)
        """What every call enters first."""
        self.given = given
        self._given = {Context, *given}
        self._providers: dict[object, Callable[..., Any]] = {}
        for function in providers:
            key = _provided_type(function)
            if (other := self._providers.setdefault(key, function)) != function:
                raise ConfigurationError(
                    f"{name_of(other)} and {name_of(function)} both provide {_label(key)}. "
                    "Remove one, or tell the two apart with typing.NewType"
                )

    def needs(self, function: Callable[..., Any], skip: int = 0) -> Needs:
        """The types of the parameters that we fill, after the first `skip`."""
        needs: Needs = {}
        for parameter in list(signature_of(function).parameters.values())[skip:]:
            if parameter.kind in _VARIADIC:
                continue
            key = self._key(function, parameter)
            if self.provides(function, parameter):
                needs[parameter.name] = key
            elif parameter.default is parameter.empty:
                missing = "it has no annotation" if key is parameter.empty else _label(key)
                raise ConfigurationError(
                    f"nothing provides the parameter `{parameter.name}` of {name_of(function)} "
                    f"({missing}). Annotate it with Context, Bus or a type that a @provider "
                    "function returns"
                )
        return needs

    def provides(self, function: Callable[..., Any], parameter: inspect.Parameter) -> bool:
        key = self._key(function, parameter)
        return key in self._given or key in self._providers

    def steps(self, needs: Iterable[object], chain: tuple[object, ...] = ()) -> list[_Step]:
        """What makes these types, each after what it needs."""
        steps: dict[object, _Step] = {}
        for key in needs:
            if key in chain:
                circle = " -> ".join(map(_label, (*chain, key)))
                raise ConfigurationError(f"providers depend on each other in a circle: {circle}")
            if key in self._providers:
                step = self._step(key, self._providers[key])
                for needed in (*self.steps(step.needs.values(), (*chain, key)), step):
                    steps.setdefault(needed.key, needed)
        return list(steps.values())

    def with_subscriber(self, subscriber: type) -> Injector:
        """An injector that makes this class too: once, or for each call if it takes parameters."""
        if subscriber in self._providers:
            return self
        try:
            build = subscriber if self.needs(subscriber) else _once(subscriber)
        except ConfigurationError:  # A scope may yet provide it. If none does, the call says so.
            build = subscriber
        extended = copy(self)
        extended._providers = {**self._providers, subscriber: build}
        return extended

    def with_given(self, types: Sequence[object]) -> Injector:
        """An injector for calls that are handed these types too, whatever else provides them."""
        extended = copy(self)
        extended._given = {*self._given, *types}
        extended._providers = {k: v for k, v in self._providers.items() if k not in types}
        return extended

    @property
    def provided(self) -> list[object]:
        return [*self._given, *self._providers]

    def _key(self, function: Callable[..., Any], parameter: inspect.Parameter) -> object:
        """`Session | None` is filled with a `Session`, if there is a provider of one."""
        key: object = resolve_annotation(function, parameter.annotation)
        options = [unaliased(option) for option in typing.get_args(key) if option is not type(None)]
        is_optional = len(options) == 1 and isinstance(key, UnionType)
        return options[0] if is_optional and key not in self._providers else key

    def _step(self, key: object, function: Callable[..., Any]) -> _Step:
        needs = self.needs(function)
        bare = inspect.unwrap(function)
        if inspect.isasyncgenfunction(function):
            function = asynccontextmanager(function)
        elif inspect.isgeneratorfunction(function):
            function = contextmanager(function)
        yields_async = inspect.isasyncgenfunction(bare)
        has_cleanup = yields_async or inspect.isgeneratorfunction(bare)
        return _Step(key, function, needs, yields_async or is_async(function), has_cleanup)


class Call:
    """A function, with the providers and context managers to enter around it.

    Those that are blocking run on the thread that the function runs on, because that is where a
    database session or transaction has to live.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        injector: Injector,
        *,
        positional: int,
        managers: Sequence[ManagerFactory | Enclosure] = (),
        subscriber: type | None = None,
        subject: Subject | None = None,
    ) -> None:
        """With `subscriber`, the function is a method, and the injector provides its `self`."""
        self.is_async = is_async(function)
        self._function = function
        self._scopes = [self._scope(m, subject, injector) for m in (*injector.around, *managers)]
        scoped = [key for scope in self._scopes for key in scope.provides]
        injector = injector.with_given(scoped)
        self._rows = rows = subject and Rows.of(subject, self.is_async, injector.provided)
        self._subscriber = subscriber
        self._needs = injector.needs(function, skip=positional + bool(subscriber))
        steps = injector.steps([*self._needs.values(), subscriber, rows and rows.session_type])
        owner = {"self": subscriber or getattr(function, "__self__", None)}
        check_awaits(function, owner | self._needs)
        self._on_loop = injector.steps(s.key for s in steps if s.is_async or self.is_async)
        on_loop = {step.key for step in self._on_loop}
        self._on_thread = [step for step in steps if step.key not in on_loop]
        self._is_bare = not (steps or self._scopes or rows)
        self.needs_loop = self.is_async or bool(self._on_loop)
        for step in () if self.is_async else self._on_loop:
            if early := set(scoped).intersection(step.needs.values()):
                raise ConfigurationError(
                    f"{name_of(step.function)} would run before the {_label(early.pop())} of "
                    f"{name_of(function)} exists, as an async provider is involved. Make those "
                    "providers blocking, or the handler `async def`"
                )

    def _scope(
        self, manager: ManagerFactory | Enclosure, subject: Subject | None, injector: Injector
    ) -> Scope:
        if not isinstance(manager, Enclosure):
            return Scope(lambda _: manager())
        assert subject is not None
        return manager.bind(subject, self.is_async, injector.given)

    def needs(self, key: object) -> bool:
        """True if the function or any of its providers takes this type."""
        every = (self._needs, *(step.needs for step in (*self._on_loop, *self._on_thread)))
        return any(key in needs.values() for needs in every)

    def __call__(self, args: tuple[Any, ...], values: Values, offload: Offload) -> Awaitable[Any]:
        if not self.needs_loop:
            return offload(partial(copy_context().run, self._run_blocking, args, values))
        if self._is_bare:
            return self._ainvoke(args, values)
        return self._run_on_loop(args, values, offload)

    async def _run_on_loop(self, args: tuple[Any, ...], values: Values, offload: Offload) -> Any:
        async with AsyncExitStack() as stack:
            for scope in self._scopes if self.is_async else ():
                try:
                    if scope.is_async:
                        await stack.enter_async_context(scope.enter(values))
                    else:
                        stack.enter_context(scope.enter(values))
                except AlreadyHandled:
                    return None
            for step in self._on_loop:
                await step.aenter(values, stack)
            if self.is_async and (rows := self._rows):
                session = values.get(rows.session_type)
                return await rows.acall(lambda m: self._ainvoke((m,), values), args[0], session)
            if self.is_async:
                return await self._ainvoke(args, values)
            return await offload(partial(copy_context().run, self._run_blocking, args, values))

    def _run_blocking(self, args: tuple[Any, ...], values: Values) -> Any:
        if self._is_bare:
            return self._checked(self._invoke(args, values))
        with ExitStack() as stack:
            for scope in self._scopes:
                try:
                    stack.enter_context(scope.enter(values))
                except AlreadyHandled:
                    return None
            for step in self._on_thread:
                step.enter(values, stack)
            if rows := self._rows:
                session = values.get(rows.session_type)
                return self._checked(
                    rows.call(lambda m: self._invoke((m,), values), args[0], session)
                )
            return self._checked(self._invoke(args, values))

    def _invoke(self, args: tuple[Any, ...], values: Values) -> Any:
        if self._subscriber:
            args = (values[self._subscriber], *args)
        if not self._needs:
            return self._function(*args)
        return self._function(*args, **{name: values[key] for name, key in self._needs.items()})

    async def _ainvoke(self, args: tuple[Any, ...], values: Values) -> Any:
        result = await self._invoke(args, values)
        return None if result is None else self._checked(result)

    def _checked(self, result: object) -> object:
        if type(result) is CoroutineType:
            result.close()
            raise TypeError(
                f"{name_of(self._function)} returned a coroutine that nothing would have run. "
                + (
                    "Put `await` after `return`."
                    if self.is_async
                    else "Make it `async def` and await that."
                )
            )
        if issubclass(type(result), Release | Unrecoverable | Discard):
            raise TypeError(
                f"{name_of(self._function)} returned {type(result).__name__}. Raise it instead."
            )
        return result


def _once(build: Callable[[], object]) -> Callable[[], object]:
    lock = threading.Lock()
    cached = cache(lambda: build())

    def get() -> object:
        with lock:
            return cached()

    return get


def _provided_type(function: Callable[..., Any]) -> object:
    if isinstance(function, type):
        return function
    annotation = signature_of(function).return_annotation
    if annotation is inspect.Signature.empty:
        raise ConfigurationError(
            f"the provider {name_of(function)} needs a return annotation, to say what it provides"
        )
    provided = resolve_annotation(function, annotation)
    bare = inspect.unwrap(function)
    yields = inspect.isgeneratorfunction(bare) or inspect.isasyncgenfunction(bare)
    if yields and typing.get_origin(provided) in _YIELDING:
        return unaliased(typing.get_args(provided)[0])
    return provided


def _label(key: object) -> str:
    return getattr(key, "__name__", None) or str(key)
