"""Dispatching in a transaction, and the relay."""

import logging
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from secrets import token_hex

import pytest
from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from messenger import (
    Batch,
    Bus,
    Chain,
    ConfigurationError,
    Context,
    Message,
    RoutingError,
    Status,
    Step,
    TransportUnavailable,
    handler,
)
from messenger.outbox.sessions import SessionOrConnection
from support.jobs import Job
from support.proxy import Proxy
from support.servers import free_ports
from support.shop import Order, database, everywhere, on_postgres, on_two, own_database
from support.waiting import wait_until

__all__ = ["database"]  # A fixture.

both_ways = pytest.mark.parametrize("option", ["transaction", "after_commit"])


class Note(Message):
    number: int = 0
    text: str = ""


class Inline(Message): ...


@pytest.fixture
def seen():
    return []


@pytest.fixture
def shop(database, make_bus, seen):
    @handler
    def note(message: Note):
        seen.append(message.number)

    @handler
    def inline(message: Inline, context: Context):
        seen.append("inline")
        context.dispatch(Note(number=9))

    def make(**settings):
        defaults = {"outbox": database.dsn, "routing": {Note: "async"}}
        bus = make_bus(note, inline, **defaults | settings)
        bus.setup("outbox")
        return bus

    return make


def work(bus):
    bus.consume(stop_when_empty=True, concurrency=1)


def nowhere():
    return f"redis://127.0.0.1:{free_ports(1)[0]}"


@contextmanager
def consuming(bus, *transports):
    worker = bus.worker(*transports, concurrency=1)
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield
    finally:
        worker.stop()
        thread.join()


@everywhere
@both_ways
def test_only_what_the_outermost_commit_holds_is_sent(shop, database, seen, option):
    bus = shop()
    with database.session() as session:
        held = {option: session}
        bus.dispatch(Note(number=0), **held)
        session.rollback()
        session.add(Order(number=1))
        assert bus.dispatch(Note(number=1), **held).status is Status.AWAITING_COMMIT
        with session.begin_nested():
            bus.dispatch(Note(number=2), **held)
        outer = session.begin_nested()
        with session.begin_nested():
            bus.dispatch(Note(number=3), **held)
        outer.rollback()
        assert bus.dispatch_many([Note(number=4), Note(number=5)], **held) == 2
        assert (bus.relay(), bus.stats()["async"].ready) == (0, 0)
        session.commit()
        session.commit()
        bus.dispatch(Note(number=6), **held)
    work(bus)
    assert (seen, database.count()) == ([1, 2, 4, 5], 0)


@on_two
@both_ways
async def test_an_async_session_does_the_same(shop, database, seen, option):
    bus = shop()
    async with AsyncSession(database.async_engine()) as session:
        held = {option: session}
        await bus.adispatch(Note(number=0), **held)
        await session.rollback()
        await bus.adispatch(Note(number=1), **held)
        savepoint = await session.begin_nested()
        await bus.adispatch(Note(number=2), **held)
        await savepoint.rollback()
        await bus.adispatch_many([Note(number=3)], **held)
        assert (await bus.arelay(), (await bus.astats())["async"].ready) == (0, 0)
        await session.commit()
        with pytest.raises(RoutingError, match="adispatch"):
            bus.dispatch(Note(), **held)
    await bus.aconsume(stop_when_empty=True, concurrency=1)
    assert seen == [1, 3]


@on_two
async def test_connections_and_scoped_sessions_are_transactions_too(shop, database, seen):
    bus = shop()
    with database.engine.begin() as connection:
        bus.dispatch(Note(number=1), transaction=connection)
        await bus.adispatch(Note(number=2), transaction=connection)
        with pytest.raises(RoutingError, match="only a session"):
            bus.dispatch(Note(), after_commit=connection)
    async with database.async_engine().begin() as connection:
        await bus.adispatch(Note(number=3), transaction=connection)
    scoped = scoped_session(sessionmaker(database.engine))
    bus.dispatch(Note(number=4), transaction=scoped)
    scoped.commit()
    await bus.aconsume(stop_when_empty=True, concurrency=1)
    assert seen == [1, 2, 3, 4]


@on_postgres
async def test_asyncpg_has_its_own_way_with_parameters(shop, database, app_name):
    pytest.importorskip("asyncpg")
    bus, url = shop(), database.engine.url.set(drivername="postgresql+asyncpg", query={})
    engine = create_async_engine(url, connect_args={"server_settings": {"search_path": app_name}})
    async with engine.begin() as connection:
        await bus.adispatch(Note(), transaction=connection)
    await engine.dispose()
    assert await bus.arelay() == 1


@everywhere
def test_a_transaction_on_another_database_is_refused(
    request, shop, make_bus, server_url, app_name, tmp_path
):
    bus, kind = shop(), request.node.callspec.params["database"]
    with own_database(kind, server_url, f"{app_name}b", tmp_path) as other:
        with other.session() as session, pytest.raises(ConfigurationError, match="messenger setup"):
            bus.dispatch(Note(), transaction=session)
        with make_bus(outbox=other.dsn) as theirs:
            theirs.setup()
        with other.session() as session:
            with pytest.raises(ConfigurationError, match="names another database"):
                bus.dispatch(Note(), transaction=session)
            session.commit()
        assert other.count() == 0


def test_mistakes_in_the_options_and_settings_are_named(shop, database, make_bus):
    with database.session() as session:
        with pytest.raises(ConfigurationError, match="Set `outbox:`"):
            make_bus().dispatch(Note(), transaction=session)
        with pytest.raises(RoutingError, match="not both"):
            shop().dispatch(Note(), transaction=session, after_commit=session)
    with pytest.raises(RoutingError, match="not Engine"):
        shop().dispatch(Note(), transaction=database.engine)
    with pytest.raises(ConfigurationError, match="outbox: redis:// cannot be an outbox"):
        make_bus(outbox="redis://localhost")
    with pytest.raises(ConfigurationError, match="top-level `name`"):
        Bus(outbox="postgresql://localhost/shop")


def test_a_session_with_several_binds_is_told_to_give_its_connection(shop, database):
    bus = shop()
    with Session(binds={Order: database.engine}) as session, session.begin():
        with pytest.raises(RoutingError, match="'mapper': Order"):
            bus.dispatch(Note(), transaction=session)
        bus.dispatch(Note(), transaction=session.connection({"mapper": Order}))
    assert database.count() == 1


def test_the_applications_sqlite_file_keeps_its_journal_mode(shop, database):
    shop().relay()
    assert database.sql("PRAGMA journal_mode") == [("delete",)]


@both_ways
def test_an_unrouted_message_runs_at_once_and_its_follow_on_waits(shop, database, seen, option):
    bus = shop()
    with database.session() as session:
        bus.dispatch(Inline(), **{option: session})
        assert seen == ["inline"]
        session.rollback()
        bus.dispatch(Inline(), **{option: session})
        session.commit()
    work(bus)
    assert seen == ["inline", "inline", 9]


@on_two
@both_ways
def test_chains_batches_and_unique_keys_wait_for_the_commit(shop, database, seen, option):
    bus = shop()
    for ending in ("rollback", "commit"):
        with database.session() as session:
            held = {option: session}
            bus.dispatch(Chain([Note(number=1), Note(number=2)]), **held)
            batch = bus.dispatch(Batch([Note(number=3)], then=Note(number=4)), **held)
            bus.dispatch(Note(number=5), unique="key", **held)
            bus.dispatch(Note(number=6), unique="key", **held)
            assert bus.find_batch(batch.id) is None
            getattr(session, ending)()
    work(bus)
    assert sorted(seen) == [1, 2, 3, 4, 5]
    assert bus.find_batch(batch.id).finished


@both_ways
def test_a_rollback_leaves_the_unique_key_free(shop, database, option):
    bus = shop()
    with database.session() as session:
        bus.dispatch(Note(), unique="key", **{option: session})
    bus.relay()
    assert bus.dispatch(Note(), unique="key").status is Status.SENT


@everywhere
def test_a_delay_counts_from_the_dispatch(shop, database):
    bus = shop()
    with database.session() as session, session.begin():
        bus.dispatch(Note(), delay=600, transaction=session)
        bus.dispatch(Chain([Note(), Note()]), delay=600, transaction=session)
        bus.dispatch(Note(), delay=700, transaction=session)
    database.sql("UPDATE messenger_outbox SET created_at = created_at - 601000")
    assert 601 <= bus.stats()["outbox"].oldest < 660
    assert bus.relay() == 3
    assert (bus.stats()["async"].ready, bus.stats()["async"].delayed) == (2, 1)


def test_after_commit_raises_at_the_commit_if_the_broker_is_down(make_bus, database):
    bus = make_bus(dsn=nowhere(), send_timeout=0.3)
    with database.session() as session:
        with pytest.raises(TransportUnavailable) as raised, session.begin():
            session.add(Order(number=1))
            bus.dispatch(Note(), after_commit=session)
        assert "has committed" in raised.value.__notes__[-1]
        session.add(Order(number=2))
        session.commit()
    assert database.numbers() == [1, 2]


@on_two
def test_an_outage_keeps_the_order_and_holds_up_no_other_transport(shop, database, dsn_of, seen):
    with Proxy(dsn_of("redis")) as proxy:
        proxy.refuse()
        bus = shop(
            transports={"async": proxy.dsn, "other": "in-memory://"},
            routing={Note: "async"},
            store="in-memory://",
            send_timeout=0.5,
        )
        with database.session() as session, session.begin():
            bus.dispatch_many((Note(number=n) for n in range(2100)), transaction=session)
            bus.dispatch(Note(number=-1), transport="other", transaction=session)
        assert bus.relay() == 1
        assert bus.stats("outbox")["outbox"].ready == 2100
        assert "TransportUnavailable" in bus.application.outbox.stuck(1)[0].error
        proxy.restore()
        assert bus.relay() == 2100
        bus.consume("async", stop_when_empty=True, concurrency=1)
        bus.close()
    assert seen == list(range(2100))


@everywhere
def test_a_row_that_cannot_be_sent_waits_without_holding_up_the_rest(shop, database, seen, caplog):
    bus, strict = shop(), shop(max_body_size=1024)
    with database.session() as session, session.begin():
        bus.dispatch(Note(number=1, text="x" * 2000), transaction=session)
        bus.dispatch(Note(number=2), transaction=session)
    with caplog.at_level(logging.ERROR):
        assert strict.relay() == 1
    assert "Cannot send row 1 of the outbox. Next try in 1s. MessageTooLarge" in caplog.text
    assert strict.stats()["outbox"].failed == 1
    assert strict.stats()["async"].ready == 1
    with consuming(bus):
        wait_until(lambda: 1 in seen)
    assert database.count() == 0


def test_a_row_of_a_newer_format_is_kept_whole(shop, database):
    bus = shop()
    with database.session() as session, session.begin():
        bus.dispatch_many([Note(), Note()], transaction=session)
    database.sql("""UPDATE messenger_outbox SET plan = CAST('{"v": 2}' AS BLOB) WHERE id = 1""")
    assert bus.relay() == 1
    [(plan, error)] = database.sql("SELECT plan, error FROM messenger_outbox")
    assert (plan, "newer version" in error) == (b'{"v": 2}', True)


def test_a_row_that_needs_the_store_does_not_hold_up_the_rest(shop, database):
    bus = shop(store=nowhere())
    with database.session() as session, session.begin():
        for key in range(50):
            bus.dispatch(Note(), unique=key, transaction=session)
        bus.dispatch(Note(), transaction=session)
    assert bus.relay() == 1
    assert database.count() == 50


@on_two
def test_services_that_share_a_database_relay_only_their_own_rows(shop, database):
    ours, theirs = shop(), shop(name=f"other{token_hex(4)}")
    with database.session() as session, session.begin():
        ours.dispatch(Note(), transaction=session)
    assert (theirs.stats()["outbox"].ready, theirs.relay()) == (0, 0)
    assert (ours.stats()["outbox"].ready, ours.relay()) == (1, 1)


@on_postgres
def test_a_transaction_that_commits_late_is_not_passed_over(shop, database, seen):
    bus = shop()
    with consuming(bus), database.session() as slow:
        bus.dispatch(Note(number=1), transaction=slow)
        with database.session() as quick, quick.begin():
            bus.dispatch(Note(number=2), transaction=quick)
        wait_until(lambda: seen == [2])
        slow.commit()
        wait_until(lambda: seen == [2, 1])


@on_postgres
def test_a_slow_send_keeps_its_lease(shop, database, dsn_of):
    with Proxy(dsn_of("redis")) as proxy:
        proxy.swallow()
        slow = shop(dsn=proxy.dsn, options={"lease": 1}, send_timeout=3)
        with database.session() as session, session.begin():
            slow.dispatch(Note(), transaction=session)
        threading.Thread(target=slow.relay).start()
        wait_until(lambda: slow.stats("outbox")["outbox"].in_flight)
        due = "SELECT available_at FROM messenger_outbox"
        first = database.sql(due)
        wait_until(lambda: database.sql(due) > first)
        wait_until(lambda: slow.application.outbox.stuck(1))


def configure(project, database, dsn, **settings):
    bus = project.configure(dsn, {"lease": "1s"}, outbox=database.dsn, **settings)
    bus.setup("outbox")
    return bus


def start(project, *arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=project.root, env=project.environment, **options)


def die(project, calls):
    children = [start(project, "-c", f"from support import shop; shop.{call}") for call in calls]
    assert {child.wait(90) for child in children} == {-signal.SIGKILL}


@on_two
def test_killing_producers_and_relays_loses_no_committed_message(project, database, sqlite_dsn):
    bus, seeded = configure(project, database, sqlite_dsn), random.Random(8)
    die(project, [f"produce({n * 1000}, {seeded.randrange(60_000)})" for n in range(4)])
    assert database.count() == len(database.numbers()) >= 4
    for moment in ("after_claim", "before_settle"):
        wait_until(lambda: bus.stats()["outbox"].in_flight == 0)
        die(project, [f"relay({moment!r})"])
    worker = project.start_worker()
    wait_until(lambda: database.count() == 0, describe=worker.log)
    runs = project.wait_for_runs(2 * len(database.numbers()))
    assert sorted(number for number, _ in {(r["number"], r["id"]) for r in runs}) == (
        database.numbers()
    )


@everywhere
def test_several_relays_send_each_row_once(project, database, dsn_of):
    bus = project.configure(dsn_of("redis"), outbox=database.dsn)
    bus.setup()
    relays = [start(project, "-m", "messenger", "relay", stderr=subprocess.PIPE) for _ in range(3)]
    try:
        assert all(b"Relaying" in relay.stderr.readline() for relay in relays)
        for _ in range(20):
            with database.session() as session, session.begin():
                bus.dispatch_many([Job()] * 30, transaction=session)
        wait_until(lambda: database.count() == 0)
        assert bus.stats()["async"].ready == 600
    finally:
        for relay in relays:
            relay.terminate()
        logs = [relay.communicate(timeout=30)[1] for relay in relays]
    assert [relay.returncode for relay in relays] == [0, 0, 0], logs


def test_setup_makes_the_tables_though_the_broker_is_down(project, database):
    bus = project.configure(nowhere(), outbox=database.dsn, send_timeout="300ms")
    done = project.run("setup", check=False)
    assert "Set up the outbox" in done.stdout
    assert "Cannot set up async" in done.stderr
    with database.session() as session, session.begin():
        bus.dispatch(Job(), transaction=session)
    assert project.json("stats", "outbox")["outbox"]["ready"] == 1
    assert "--stuck" in project.run("relay", "--stop-when-empty", check=False).stderr
    [row] = project.json("relay", "--stuck")
    assert (row["row"], row["transport"]) == (1, "async")
    assert "TransportUnavailable" in row["error"]


@everywhere
def test_the_printed_sql_makes_a_working_outbox(project, database):
    dsn = f"{database.dsn}{'&' if '?' in database.dsn else '?'}auto_setup=false"
    bus = project.configure("in-memory://", outbox=dsn)
    for statement in project.run("setup", "--sql").stdout.split(";")[:-1]:
        database.sql(statement)
    with database.session() as session, session.begin():
        bus.dispatch(Job(), transaction=session)
    assert bus.relay() == 1


async def test_on_sqlite_a_savepoint_that_comes_first_does_not_commit_its_row(shop, database):
    bus = shop()
    for ending, rows in (("rollback", 0), ("commit", 2)):
        with database.session() as session:
            with session.begin_nested(), session.begin_nested():
                bus.dispatch(Note(), transaction=session)
            getattr(session, ending)()
        async with AsyncSession(database.async_engine()) as session:
            async with session.begin_nested():
                await bus.adispatch(Note(), transaction=session)
            await getattr(session, ending)()
        assert database.count() == rows


@everywhere
def test_many_messages_take_few_statements_and_keep_their_order(shop, database, seen):
    bus, statements = shop(), []
    event.listen(database.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    notes = [Note(number=n, text="x" * 2_000_000 * (n == 7)) for n in range(400)]
    with database.engine.begin() as connection:
        assert bus.dispatch_many([*notes, Inline()], transaction=connection) == 401
    assert 2 < sum(statement.startswith("INSERT") for statement in statements) < 40
    work(bus)
    assert seen == ["inline", *range(400), 9]


def test_a_member_that_the_broker_refuses_waits_and_its_batch_goes_on(
    shop, database, amqp_url, app_name, seen
):
    queues = {f"{app_name}.one": {"arguments": {"x-max-length": 2}}}
    full = {"dsn": amqp_url, "options": {"queue_type": "classic", "queues": queues}}
    bus = shop(transports={"async": "in-memory://", "full": full}, store=database.dsn)
    members = [
        Chain([Step(Note(number=n), transport="full"), Note(number=n + 10)]) for n in range(3)
    ]
    with database.engine.begin() as connection:
        id = bus.dispatch(Batch(members, then=Note(number=99)), transaction=connection).id
    bus.relay()
    assert (bus.stats("outbox")["outbox"].failed, bus.find_batch(id).cancelled) == (1, False)
    with consuming(bus):
        wait_until(lambda: 99 in seen)
    assert sorted(seen) == [0, 1, 2, 10, 11, 12, 99]


def test_a_frameworks_transaction_takes_a_dispatch_unless_it_is_told_not_to(shop, database):
    bus = shop()
    with database.session() as ambient, database.session() as given:
        bus.application.ambient_holder = lambda: SessionOrConnection(
            bus.application.outbox, ambient
        )
        assert bus.dispatch(Note()).status is Status.AWAITING_COMMIT
        assert bus.dispatch_many([Note()]) == 1
        assert bus.dispatch(Note(), transaction=False).status is Status.SENT
        bus.dispatch_many([Note()], transaction=False)
        bus.dispatch(Note(), after_commit=given)
        given.commit()
        assert bus.stats("async")["async"].ready == 3
        ambient.commit()
    assert database.count() == 2
