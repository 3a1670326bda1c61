"""A fake bus sees what a transaction has committed, with no relay."""

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from messenger import Chain, Context, Message, Status, handler
from messenger.contrib.sqlalchemy import Transactional


class Ship(Message):
    order: int


class Bill(Message):
    order: int


@pytest.fixture
def engine(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db", connect_args={"isolation_level": None})
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    yield engine
    engine.dispose()


@pytest.fixture
def bus(make_bus, tmp_path):
    @handler
    def ship(message: Ship): ...

    yield make_bus(ship, outbox=f"sqlite:///{tmp_path}/never-opened.db")
    assert not (tmp_path / "never-opened.db").exists()


@pytest.fixture
def fake(bus):
    with bus.fake() as fake:
        yield fake


@pytest.mark.parametrize(
    ("option", "kind"),
    [("transaction", "session"), ("transaction", "connection"), ("after_commit", "session")],
)
def test_only_what_is_committed_is_recorded(bus, fake, engine, option, kind):
    with Session(engine) if kind == "session" else engine.connect() as given:

        def dispatch(order, **options):
            return bus.dispatch(Ship(order=order), **options, **{option: given})

        dispatch(1)
        given.rollback()
        assert dispatch(2, delay=60).status is Status.AWAITING_COMMIT
        with given.begin_nested() as outer:
            with given.begin_nested():
                dispatch(3)
            outer.rollback()
        with given.begin_nested():
            bus.dispatch(Chain([Ship(order=4), Ship(order=5)]), **{option: given})
        fake.assert_nothing_dispatched()
        given.commit()
        dispatch(6)
    assert fake.dispatched() == [Ship(order=2), Ship(order=4)]
    fake.assert_dispatched(Ship(order=2), delay=60)
    fake.assert_chained([Ship, Ship])
    assert fake.drain().handled == 3


def test_a_session_inside_the_tests_own_transaction_still_commits(bus, fake, engine):
    with engine.connect() as connection, connection.begin() as outer:
        with Session(connection, join_transaction_mode="create_savepoint") as session:
            bus.dispatch(Ship(order=1), transaction=session)
            session.commit()
        assert fake.drain().handled == 1
        outer.rollback()


async def test_an_async_session_or_connection_commits_too(bus, fake):
    engine = create_async_engine("sqlite+aiosqlite://")
    async with AsyncSession(engine) as session, session.begin():
        await bus.adispatch(Ship(order=1), transaction=session)
    async with engine.connect() as connection:
        await bus.adispatch(Ship(order=2), transaction=connection)
        assert fake.dispatched() == [Ship(order=1)]
        await connection.commit()
    await engine.dispose()
    assert (await fake.adrain()).handled == 2


def test_a_transactional_handlers_follow_ons_go_with_its_commit(make_bus, engine):
    @handler(middleware=[Transactional(engine)])
    def ship(message: Ship, session: Session, context: Context):
        bus.dispatch(Bill(order=context.attempt), transaction=session)
        session.commit()
        context.dispatch(Bill(order=10 * context.attempt))
        session.execute(text("select 1" if context.attempt > 1 else "nonsense"))

    @handler
    def bill(message: Bill): ...

    bus = make_bus(ship, bill, outbox=str(engine.url))
    with bus.fake() as fake:
        bus.setup()
        bus.dispatch(Ship(order=1))
        assert fake.drain().handled == 3
    assert fake.dispatched(Bill) == [Bill(order=2), Bill(order=20)]
