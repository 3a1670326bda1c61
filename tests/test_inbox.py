"""The transaction middleware: a handler's session, its inbox and its follow-ons."""

import signal
import threading
import time

import pytest
import yaml
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, sessionmaker

from messenger import (
    Batch,
    Chain,
    ConfigurationError,
    Context,
    HandlerTimeout,
    Message,
    Ref,
    handler,
    provider,
)
from messenger.contrib.sqlalchemy import Transactional
from support.shop import Order, database, everywhere, on_postgres, on_two
from support.waiting import wait_until

__all__ = ["database"]  # A fixture.


class Place(Message):
    number: int = 1


class Placed(Message):
    number: int = 1


@pytest.fixture
def heard():
    return []


@pytest.fixture
def shop(database, make_bus, heard):
    @handler
    def hear(message: Placed):
        heard.append(message.number)

    def make(*handlers, **settings):
        bus = make_bus(hear, *handlers, outbox=database.dsn, **settings)
        bus.setup("outbox")
        return bus

    return make


def work(bus, **options):
    return bus.consume(stop_when_empty=True, **options)


@on_two
@pytest.mark.parametrize("style", ["blocking", "async"])
def test_failures_and_redeliveries_leave_one_effect_and_one_follow_on(shop, database, heard, style):
    def place(session, context):
        session.add(Order(number=context.attempt))
        context.dispatch(Placed(number=context.attempt))

    @handler(middleware=[Transactional(database.engine)])
    def blocking(message: Place, session: Session, context: Context):
        place(session, context)
        session.commit()  # Habit. It must not get past the transaction.
        assert context.attempt > 2

    @handler(middleware=[Transactional(database.async_engine())])
    async def concurrent(message: Place, session: AsyncSession, context: Context):
        place(session, context)
        await session.commit()
        assert context.attempt > 2

    bus = shop(blocking if style == "blocking" else concurrent)
    for _ in range(2):
        bus.dispatch(Place(), id="once")
        assert work(bus).failed == 0
    assert (database.numbers(), heard) == ([3], [3])
    assert (database.count(), database.count("messenger_inbox")) == (0, 1)


@everywhere
def test_deliveries_at_the_same_time_have_one_effect(shop, database, heard):
    @handler(middleware=[Transactional(sessionmaker(database.engine))])
    def place(message: Place, session: Session, context: Context):
        session.add(Order(number=message.number))
        context.dispatch(Placed(number=message.number))

    bus = shop(place)
    for number in range(40):
        bus.dispatch(Place(number=number // 4), id=f"order {number // 4}")
    assert work(bus).handled == 50
    assert database.numbers() == sorted(heard) == list(range(10))


def test_each_handler_has_its_own_mark_and_one_middleware_can_serve_them_all(shop, database):
    class Orders:
        def __init__(self, session):
            self.add = lambda number: session.add(Order(number=number))

    @provider
    def orders(session: Session) -> Orders:
        return Orders(session)

    @handler
    def first(message: Place, orders: Orders):
        orders.add(1)

    class Second:
        def __init__(self, session: Session):
            self.session = session

        @handler
        def place(self, message: Place):
            self.session.add(Order(number=2))

    @handler(middleware=[Transactional(database.engine, inbox=False)])
    def each_time(messages: list[Place], session: Session):
        session.add_all(Order(number=3) for _ in messages)

    bus = shop(orders, first, Second, each_time, middleware=[Transactional(database.engine)])
    for _ in range(2):
        bus.dispatch(Place(), id="once")
        work(bus)
    assert database.numbers() == [1, 2, 3, 3]


@on_two
def test_a_commit_that_fails_sends_no_follow_on_and_leaves_no_mark(shop, database, heard):
    @handler(middleware=[Transactional(database.engine)], retry=0)
    def place(message: Place, session: Session, context: Context):
        context.dispatch(Placed())
        session.add(Order(number=None))

    bus = shop(place)
    bus.dispatch(Place())
    assert work(bus).failed == 1
    assert (heard, database.count("messenger_inbox")) == ([], 0)


@on_postgres
def test_a_chain_goes_on_past_a_step_that_had_already_committed(shop, database, heard):
    @handler(middleware=[Transactional(database.engine)])
    def place(message: Place, session: Session):
        session.add(Order(number=1))

    bus = shop(place)
    for _ in range(2):
        bus.dispatch(Chain([Place(), Placed()]), id="chain")
        work(bus)
    assert (database.numbers(), heard) == ([1], [1, 1])


@on_two
@pytest.mark.parametrize("option", ["transaction", "after_commit"])
def test_an_inline_handler_joins_the_transaction_of_its_caller(shop, database, heard, option):
    @handler(middleware=[Transactional(database.engine)])
    def place(message: Place, session: Session, context: Context):
        session.add(Order(number=message.number))
        context.dispatch(Place(number=2) if message.number == 1 else Placed())

    bus = shop(place, routing={Placed: "async"})
    with database.session() as session:
        bus.dispatch(Place(), **{option: session})
        session.rollback()
        assert (database.numbers(), database.count()) == ([], 0)
        bus.dispatch(Place(), **{option: session})
        session.commit()
    work(bus)
    assert (database.numbers(), heard) == ([1, 2], [1])


async def test_an_async_inline_handler_joins_too(shop, database):
    engine = database.async_engine()

    @handler(middleware=[Transactional(engine)])
    async def place(message: Place, session: AsyncSession):
        session.add(Order(number=message.number))

    bus = shop(place, routing={})
    async with AsyncSession(engine) as session:
        await bus.adispatch(Place(number=1), transaction=session)
        await session.rollback()
        await bus.adispatch(Place(number=2), transaction=session)
        await session.commit()
    assert database.numbers() == [2]


def test_after_commit_in_a_handler_waits_for_the_real_commit(shop, database, heard):
    @handler(middleware=[Transactional(database.engine)])
    def place(message: Place, session: Session, context: Context):
        bus.dispatch(Placed(number=context.attempt), after_commit=session)
        session.commit()
        assert context.attempt == 2

    bus = shop(place)
    bus.dispatch(Place())
    work(bus)
    assert heard == [2]


@everywhere
def test_the_relay_prunes_the_marks_that_have_expired(shop, database):
    @handler(middleware=[Transactional(database.engine, keep=0.01)])
    def brief(message: Place): ...

    @handler(middleware=[Transactional(database.engine)])
    def lasting(message: Place): ...

    bus = shop(brief, lasting)
    bus.handle(Place())
    assert database.count("messenger_inbox") == 2
    wait_until(lambda: bus.relay() == 0 and database.count("messenger_inbox") == 1)
    [(left,)] = database.sql("SELECT expires_at FROM messenger_inbox")
    assert left / 1000 - time.time() == pytest.approx(7 * 86400, abs=600)


def test_what_could_not_be_transactional_is_refused(shop, make_bus, database):
    middleware = [Transactional(database.engine)]

    @handler
    async def concurrent(message: Place): ...

    @handler
    def many(messages: list[Place]): ...

    with pytest.raises(ConfigurationError, match="AsyncEngine"):
        shop(concurrent, middleware=middleware)
    with pytest.raises(ConfigurationError, match="inbox=False"):
        shop(many, middleware=middleware)
    with pytest.raises(ConfigurationError, match="needs an outbox"):
        make_bus(many, middleware=middleware)


@pytest.mark.parametrize(
    ("database", "style"),
    [("sqlite", "blocking"), ("mysql", "blocking"), ("postgres", "async")],
    indirect=["database"],
)
def test_what_a_handler_adds_to_its_chain_and_batch_outlives_a_failure_after_the_commit(
    shop, database, heard, style
):
    async def fail_once(envelope, call_next):
        handled = await call_next(envelope)
        assert envelope.attempt > 1
        return handled

    def place(session, context):
        session.add(Order(number=context.attempt))
        context.chain.append(Placed(number=3))
        context.chain.prepend(Placed(number=1))
        context.batch.add([Placed(number=0)])

    @handler(middleware=[fail_once, Transactional(database.engine)])
    def blocking(message: Place, session: Session, context: Context):
        place(session, context)

    handlers = [blocking]
    if style == "async":

        @handler(middleware=[fail_once, Transactional(database.async_engine())])
        async def concurrent(message: Place, session: AsyncSession, context: Context):
            place(session, context)

        handlers = [concurrent]
    bus = shop(*handlers, store="in-memory://")
    bus.dispatch(Batch([Chain([Place(), Placed(number=2)])], then=Placed(number=4)))
    assert work(bus, concurrency=1).failed == 0
    assert (database.numbers(), heard) == ([1], [0, 1, 2, 3, 4])


@on_postgres
def test_a_handler_that_outlives_its_timeout_commits_no_mark_without_its_follow_ons(
    shop, database, heard
):
    timed_out = threading.Event()

    async def notice(envelope, call_next):
        try:
            return await call_next(envelope)
        finally:
            timed_out.set()

    @handler(middleware=[notice, Transactional(database.engine)], timeout=1)
    def place(message: Place, session: Session, context: Context):
        session.add(Order(number=1))
        context.dispatch(Placed())
        timed_out.wait(30)

    bus = shop(place)
    bus.dispatch(Place())
    with pytest.raises(HandlerTimeout):
        work(bus)
    bus.consume(limit=2, time_limit=30)
    assert (database.numbers(), heard) == ([1], [1])


def test_an_engine_that_cannot_roll_back_fails_the_message_and_leaves_no_mark(shop, database):
    engine = database.engine.execution_options(isolation_level="AUTOCOMMIT")

    @handler(middleware=[Transactional(engine)])
    def place(message: Place): ...

    with pytest.raises(ConfigurationError, match="AUTOCOMMIT"):
        shop(place).handle(Place())
    assert database.count("messenger_inbox") == 0


def test_an_inline_handler_gets_the_current_row_once_its_callers_transaction_has_ended(
    shop, database
):
    class Raise(Message):
        order: Ref[Order]

    @handler(middleware=[Transactional(database.engine)])
    def add_one(message: Raise):
        message.order.number += 1

    bus = shop(add_one, routing={})
    with database.session() as session:
        session.add(order := Order(number=0))
        session.flush()
        bus.dispatch(Raise(order=order), transaction=session)
        bus.dispatch(Chain([Raise(order=order)] * 2), after_commit=session)
        session.commit()
    bus.dispatch(Raise(order=order))
    assert database.numbers() == [4]


@on_two
def test_a_worker_killed_between_its_commit_and_its_ack_repeats_nothing(
    project, database, sqlite_dsn
):
    (project.root / "db.py").write_text(
        f"from support.shop import engine_for\nengine = engine_for({database.dsn!r})"
    )
    (project.root / "fatal.py").write_text(FATAL)
    project.configure(sqlite_dsn, {"lease": "1s"}, outbox=database.dsn).setup()
    settings = yaml.safe_load(project.file.read_text())
    settings["handlers"] = ["fatal"]
    settings["middleware"] = [{"messenger.contrib.sqlalchemy.Transactional": ["db.engine"]}]
    project.file.write_text(yaml.safe_dump(settings))
    project.run("dispatch", "job", '{"number": 1}')
    assert project.start_worker().process.wait(60) == -signal.SIGKILL
    assert database.numbers() == [1]
    worker = project.start_worker()
    worker.wait_for_log("after 1").wait_for_log("after 2").stop()
    assert database.numbers() == [1, 2]


FATAL = """
import os, pathlib, signal
from sqlalchemy.orm import Session
from messenger import Context, handler
from support.jobs import Job
from support.shop import Order

async def die_once(envelope, call_next):
    await call_next(envelope)
    if not os.path.exists("died"):
        pathlib.Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    print("after", envelope.message.number)

@handler(middleware=[die_once])
def place(message: Job, session: Session, context: Context):
    session.add(Order(number=message.number))
    context.dispatch(Job(number=2), when=message.number == 1)
"""
