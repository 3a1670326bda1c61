"""Handlers, providers and middleware, run inline."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from messenger import (
    Bus,
    ConfigurationError,
    Context,
    Discard,
    HandledStamp,
    HandlerFailed,
    HandlerTimeout,
    InvalidMessage,
    Message,
    MessengerError,
    NoHandler,
    Stamp,
    Status,
    handler,
    provider,
)


class Ping(Message):
    number: int = 0


class LoudPing(Ping):
    pass


class Pong(Message):
    pass


class Session:
    pass


class Repository:
    def __init__(self, session):
        self.session = session


@handler
def double(message: Ping):
    return message.number * 2


@handler
async def double_async(message: Ping):
    await asyncio.sleep(0)
    return message.number * 2


@pytest.mark.parametrize("function", [double, double_async])
class TestEitherKindOfHandler:
    def test_runs_inline_for_a_blocking_caller(self, function):
        envelope = Bus([function]).dispatch(Ping(number=4))
        assert (envelope.status, envelope.result) == (Status.HANDLED, 8)

    async def test_runs_inline_for_an_asyncio_caller(self, function):
        assert await Bus([function]).ahandle(Ping(number=4)) == 8

    async def test_runs_for_a_blocking_call_inside_a_running_loop(self, function):
        assert Bus([function]).handle(Ping(number=4)) == 8


def test_plain_models_and_dataclasses_are_messages():
    class Model(BaseModel):
        text: str

    @dataclass
    class Data:
        text: str

    @handler
    def echo(message: Model | Data):
        return message.text

    bus = Bus([echo])
    assert [bus.handle(Model(text="a")), bus.handle(Data("b"))] == ["a", "b"]


@pytest.mark.parametrize("value", [{"number": 1}, "ping", Ping, None])
def test_anything_else_is_refused(value):
    with pytest.raises(InvalidMessage, match="is not a message"):
        Bus([double]).dispatch(value)


def test_a_message_with_no_handler_says_what_to_do():
    with pytest.raises(NoHandler, match="@handler"):
        Bus([double]).dispatch(Pong())


def test_when_false_runs_nothing():
    assert Bus().dispatch(Ping(), when=False).status is Status.SKIPPED


def test_handlers_run_by_priority_then_most_specific_first():
    def named(name, annotation, **options):
        def function(message: annotation):
            return name

        return handler(name=name, **options)(function)

    bus = Bus([named("base", Ping), named("own", LoudPing), named("first", Message, priority=1)])
    envelope = bus.dispatch(LoudPing())
    assert [stamp.result for stamp in envelope.all(HandledStamp)] == ["first", "own", "base"]
    assert [s.result for s in bus.dispatch(Ping()).all(HandledStamp)] == ["first", "base"]


def test_a_subscriber_is_built_once_unless_it_has_dependencies():
    class Counter:
        count = 0

        @handler
        def on_ping(self, message: Ping):
            self.count += 1
            return self.count

    class PerCall:
        def __init__(self, context: Context):
            self.context = context

        @handler
        async def on_pong(self, message: Pong):
            return self.context.id

    bus = Bus([Counter, PerCall])
    assert [bus.handle(Ping()), bus.handle(Ping())] == [1, 2]
    assert [bus.dispatch(Pong(), id=id).result for id in "ab"] == ["a", "b"]
    ready_made = Counter()
    Bus([ready_made]).handle(Ping())
    assert ready_made.count == 1


def test_a_callable_class_can_be_a_handler():
    @handler
    class Triple:
        def __call__(self, message: Ping):
            return message.number * 3

    assert Bus([Triple]).handle(Ping(number=2)) == 6


def test_a_lone_failure_is_raised_as_itself_and_several_together():
    @handler
    def first(message: Ping):
        raise KeyError("one")

    @handler
    async def second(message: LoudPing):
        raise ValueError("two")

    bus = Bus([first, second])
    with pytest.raises(KeyError):
        bus.handle(Ping())
    with pytest.raises(HandlerFailed) as raised:
        bus.handle(LoudPing())
    assert sorted(map(repr, raised.value.errors.values())) == [
        "KeyError('one')",
        "ValueError('two')",
    ]


def test_discard_inline_is_a_skip():
    @handler
    def drop(message: Ping):
        raise Discard

    assert Bus([drop]).dispatch(Ping()).status is Status.SKIPPED


async def passing(envelope, call_next):
    await asyncio.sleep(0)
    return await call_next(envelope)


@pytest.mark.parametrize("middleware", [[], [passing]])
def test_an_inline_blocking_handler_runs_on_the_callers_thread_outside_any_loop(middleware):
    @handler
    def where(message: Ping, bus: Bus):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        return bus.handle(Ping(number=0)) if message.number else threading.current_thread()

    assert Bus([where], middleware=middleware).handle(Ping(number=1)) is threading.current_thread()


async def test_an_inline_blocking_handler_leaves_an_asyncio_callers_loop_free():
    loop_went_on = threading.Event()

    @handler
    def wait(message: Ping):
        loop.call_soon_threadsafe(loop_went_on.set)
        return loop_went_on.wait(10)

    loop = asyncio.get_running_loop()
    assert await Bus([wait]).ahandle(Ping())


def test_context_variables_leak_neither_to_the_caller_nor_to_a_sibling():
    variable = ContextVar("variable", default="unset")
    seen = []

    def look_and_set():
        seen.append(variable.get())
        variable.set("leaked")

    @handler
    async def first(message: Ping):
        look_and_set()

    @handler
    def second(message: Ping):
        look_and_set()

    @handler
    async def third(message: Ping):
        look_and_set()

    Bus([first, second, third]).dispatch(Ping())
    Bus([second]).dispatch(Ping())
    assert [*seen, variable.get()] == ["unset"] * 5


class TestProviders:
    def test_a_generator_lives_for_one_call_on_the_handlers_thread(self, make_bus):
        events = []

        @provider
        def session() -> Iterator[Session]:
            events.append(("open", threading.get_ident()))
            yield Session()
            events.append(("close", threading.get_ident()))

        @provider
        def repository(session: Session) -> Repository:
            return Repository(session)

        @handler
        def use(message: Ping, repository: Repository, session: Session):
            events.append((repository.session is session, threading.get_ident()))

        bus = make_bus(use, session, repository)
        bus.dispatch(Ping())
        bus.consume(limit=1)
        assert [event for event, _ in events] == ["open", True, "close"]
        assert len({thread for _, thread in events}) == 1

    def test_an_async_generator_serves_a_blocking_handler(self):
        events = []

        @provider
        async def session() -> AsyncIterator[Session]:
            yield Session()
            events.append("closed")

        @handler
        def use(message: Ping, session: Session | None = None, page_size: int = 20):
            events.append((type(session), page_size))

        Bus([use], providers=[session]).dispatch(Ping())
        assert events == [(Session, 20), "closed"]

    def test_one_that_swallows_the_error_does_not_hide_it(self):
        rolled_back = []

        @provider
        def session() -> Iterator[Session]:
            try:
                yield Session()
            except ValueError as error:
                rolled_back.append(str(error))

        @handler
        def use(message: Ping, session: Session):
            raise ValueError("bad")

        with pytest.raises(ValueError, match="bad"):
            Bus([use, session]).dispatch(Ping())
        assert rolled_back == ["bad"]

    def test_a_circle_is_refused(self):
        @provider
        def session(repository: Repository) -> Session: ...

        @provider
        def repository(session: Session) -> Repository: ...

        @handler
        def use(message: Ping, session: Session): ...

        with pytest.raises(ConfigurationError, match="Session -> Repository -> Session"):
            Bus([use, session, repository])


class Tenant(Stamp):
    name: str


class TestMiddleware:
    def test_the_buses_stack_runs_at_dispatch_and_in_the_worker_and_the_handlers_inside(
        self, make_bus
    ):
        trace = []

        def tracing(name):
            async def middleware(envelope, call_next):
                trace.append(f"{name} in, received={envelope.received}")
                envelope = await call_next(envelope)
                trace.append(f"{name} out, {envelope.status}")
                return envelope

            return middleware

        @handler(middleware=[tracing("own")])
        def work(message: Ping):
            trace.append("handler")

        bus = make_bus(work, middleware=[tracing("a"), tracing("b")])
        bus.dispatch(Ping())
        bus.consume(limit=1)
        assert trace == [
            *("a in, received=False", "b in, received=False", "b out, sent", "a out, sent"),
            *("a in, received=True", "b in, received=True", "own in, received=True", "handler"),
            *("own out, handled", "b out, handled", "a out, handled"),
        ]

    def test_a_stamp_and_a_variable_that_it_sets_reach_the_handler(self, make_bus):
        tenant = ContextVar("tenant")
        seen = []

        async def carry_tenant(envelope, call_next):
            if not envelope.received:
                return await call_next(envelope.with_stamps(Tenant(name="acme")))
            tenant.set(envelope.last(Tenant).name)
            return await call_next(envelope)

        @handler
        def work(message: Ping):
            seen.append(tenant.get())

        bus = make_bus(work, middleware=[carry_tenant])
        bus.dispatch(Ping())
        bus.consume(limit=1)
        assert seen == ["acme"]

    def test_it_may_replace_the_message_and_drop_a_stamp(self):
        async def rewrite(envelope, call_next):
            return await call_next(envelope.with_message(Ping(number=5)).without(Tenant))

        envelope = Bus([double], middleware=[rewrite]).dispatch(Ping(), stamps=[Tenant(name="a")])
        assert (envelope.result, envelope.last(Tenant)) == (10, None)

    def test_one_that_does_not_call_on_skips_the_message(self, make_bus):
        async def refuse(envelope, call_next):
            return envelope

        bus = make_bus(middleware=[refuse])
        assert bus.dispatch(Ping()).status is Status.SKIPPED
        assert bus.stats()["async"].ready == 0

    def test_one_that_forgets_to_return_is_named(self):
        async def forgetful(envelope, call_next):
            await call_next(envelope)

        with pytest.raises(ConfigurationError, match="did not return the envelope"):
            Bus([double], middleware=[forgetful]).dispatch(Ping())

    def test_a_context_manager_is_entered_on_the_handlers_thread_for_every_call(self, make_bus):
        events = []

        @contextmanager
        def atomic(label="factory"):
            events.append((label, threading.get_ident()))
            yield

        @asynccontextmanager
        async def span():
            events.append(("span", None))
            yield

        @handler(middleware=[span, atomic, atomic("instance")])
        def work(message: Ping):
            events.append(("handler", threading.get_ident()))

        bus = make_bus(work)
        bus.dispatch_many([Ping(), Ping()])
        assert bus.consume(limit=2, concurrency=1).handled == 2
        assert [event for event, _ in events] == ["span", "factory", "instance", "handler"] * 2
        assert len({thread for _, thread in events if thread}) == 1


class TestFollowOns:
    def test_inline_they_run_after_their_parent_has_succeeded(self):
        order = []

        @handler
        def parent(message: Ping, context: Context):
            context.dispatch(Pong())
            order.append("parent")
            if message.number:
                raise ValueError

        @handler
        async def child(message: Pong):
            order.append("child")

        bus = Bus([parent, child])
        bus.dispatch(Ping())
        with pytest.raises(ValueError):
            bus.dispatch(Ping(number=1))
        assert order == ["parent", "child", "parent"]

    def test_their_ids_follow_from_their_parents(self, make_bus):
        @handler
        def parent(message: Ping, context: Context):
            return [context.dispatch(Pong()).id for _ in range(2)]

        bus = make_bus(parent, routing={Pong: "async"})
        first, again, other = (bus.dispatch(Ping(), id=id).result for id in "aab")
        assert first == again
        assert len({*first, *other}) == 4

    def test_a_context_kept_past_its_handler_refuses_rather_than_drops(self):
        @handler
        def keep(message: Ping, context: Context):
            return context

        with pytest.raises(MessengerError, match="has ended"):
            Bus([keep]).handle(Ping()).dispatch(Pong())


def test_an_async_handler_is_cancelled_at_its_timeout():
    @handler(timeout=0.02)
    async def hang(message: Ping):
        await asyncio.Event().wait()

    with pytest.raises(HandlerTimeout, match="after 20ms"):
        Bus([hang]).dispatch(Ping())


def test_a_coroutine_that_would_never_run_is_not_a_success():
    @handler
    def forgets_to_await(message: Ping):
        return double_async(message)

    with pytest.raises(TypeError, match="async def"):
        Bus([forgets_to_await]).dispatch(Ping())


def unannotated(message): ...
def takes_a_dict(message: dict): ...
def unprovided(message: Ping, session: Session): ...
def unresolved(message: Missing): ...  # noqa: F821
def unresolved_in_quotes(message: "Missing"): ...  # noqa: F821, UP037
def blocking(message: Ping): ...


def yields(message: Ping):
    yield


@pytest.mark.parametrize(
    ("function", "options", "complaint"),
    [
        (unannotated, {}, "Annotate its first parameter"),
        (takes_a_dict, {}, "must be a message class"),
        (unprovided, {}, "nothing provides the parameter `session`"),
        (unresolved, {}, "cannot read the annotation 'Missing'"),
        (unresolved_in_quotes, {}, "cannot read the annotation 'Missing'"),
        (yields, {}, "yields"),
        (blocking, {"bus": "defualt"}, "Did you mean 'default'"),
        (blocking, {"middleware": [lambda envelope, call_next: None]}, "async def middleware"),
        (blocking, {"name": "test_handlers.double"}, "two handlers are called"),
    ],
)
def test_a_mistake_in_a_handler_stops_start_up(function, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Bus([double, handler(**options)(function)])


def test_two_classes_cannot_share_a_wire_name():
    class One(Message, name="same"): ...

    class Two(Message, aliases=["same"]): ...

    with pytest.raises(ConfigurationError, match="both called 'same'"):
        Bus(messages=[One, Two])


def test_a_name_that_only_type_checkers_know_may_stand_where_nothing_is_injected():
    def helper() -> Missing:  # noqa: F821
        return 7

    async def passing(envelope: Missing, call_next: Missing):  # noqa: F821
        return await call_next(envelope)

    @handler(middleware=[passing])
    def work(message: Ping) -> Missing:  # noqa: F821
        helper()
        return 7

    assert Bus(handlers=[work]).dispatch(Ping()).result == 7


def test_type_aliases_stand_for_what_they_name():
    type Incoming = Ping
    type Price = float

    @provider
    def price() -> Iterator[Price]:
        yield 1.5

    @handler
    def work(message: Incoming, named: Price, bare: float, optional: Price | None):
        return named, bare, optional

    assert Bus(handlers=[work, price]).dispatch(Ping()).result == (1.5, 1.5, 1.5)
