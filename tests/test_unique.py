"""`dispatch(..., unique=key)`."""

import asyncio
import os
import signal
import sqlite3
from contextlib import closing

import pytest

from messenger import (
    Context,
    Discard,
    InvalidMessage,
    Message,
    StoreUnavailable,
    TransportUnavailable,
    clock,
    handler,
)
from support.guarded import STORES, Plain, Report, configure, forked, race
from support.proxy import Proxy
from support.waiting import wait_until


def is_sent(bus, message=None, **options):
    status = bus.dispatch(message or Plain(), **{"unique": "k"} | options).status
    assert status in ("sent", "duplicate")
    return status == "sent"


@pytest.mark.parametrize("kind", STORES)
def test_of_competing_producers_one_sends_and_a_crash_frees_nothing(project, dsn_of, kind):
    bus = configure(project, dsn_of(kind), options={"lease": "1s"})
    bus.setup()
    sent = race(lambda _: [is_sent(bus, Plain(waits_for_gate=True), unique=n) for n in range(5)])
    assert [sum(each) for each in zip(*sent, strict=True)] == [1] * 5
    worker = project.start_worker()
    project.wait_for_runs(5)
    assert not is_sent(bus, unique=0)
    worker.process.kill()
    worker.process.wait()
    assert not is_sent(bus, unique=0)
    project.open_gate()
    bus.consume(limit=5, time_limit=30)
    assert all(is_sent(bus, unique=n) for n in range(5))


def test_a_key_belongs_to_one_type_and_true_stands_for_the_fields(make_bus):
    bus = make_bus()
    assert [is_sent(bus, each) for each in (Plain(), Report(), Plain(number=2))] == [1, 1, 0]
    assert [is_sent(bus, Plain(number=n), unique=True) for n in (1, 2, 1)] == [1, 1, 0]
    assert [is_sent(bus, unique=key) for key in (0, "0", "", "", False, None)] == [1, 0, 1, 0, 1, 1]
    assert bus.stats()["async"].ready == 8
    for options in ({"unique": [1]}, {"unique_for": 5}, {"unique": "k", "unique_for": -1}):
        with pytest.raises(InvalidMessage, match="unique"):
            bus.dispatch(Plain(), **options)


@pytest.mark.parametrize("error", [None, Discard, ValueError])
def test_it_is_held_through_retries_and_freed_by_any_ending(make_bus, error):
    sent_meanwhile = []

    @handler
    def work(message: Plain, context: Context):
        sent_meanwhile.append(is_sent(bus))
        if context.attempt == 1 or error:
            raise ValueError if context.attempt == 1 else error

    bus = make_bus(work, retry={"max_retries": 1, "delay": 0.01})
    assert is_sent(bus)
    bus.consume(limit=2, time_limit=30)
    assert (sent_meanwhile, is_sent(bus)) == ([False, False], True)
    assert len(list(bus.failed.show())) == (error is ValueError)


def test_a_message_that_cannot_be_decoded_frees_its_key(make_bus, sqlite_dsn):
    class Changed(Message, name="plain"):
        required: int

    @handler
    def work(message: Changed): ...

    producer = make_bus(dsn=sqlite_dsn)
    assert is_sent(producer)
    assert make_bus(work, dsn=sqlite_dsn).consume(limit=1, time_limit=30).failed == 1
    assert is_sent(producer)


def test_a_failed_send_frees_its_key(make_bus, dsn_of, sqlite_dsn):
    with Proxy(dsn_of("redis")) as proxy:
        bus = make_bus(dsn=proxy.dsn, store=sqlite_dsn, send_timeout=0.3)
        proxy.refuse()
        with pytest.raises(TransportUnavailable):
            is_sent(bus)
    assert is_sent(make_bus(store=sqlite_dsn))


def test_nothing_is_sent_while_the_store_is_down(make_bus, dsn_of):
    with Proxy(dsn_of("redis")) as proxy:
        bus = make_bus(store=proxy.dsn)
        proxy.refuse()
        with pytest.raises(StoreUnavailable):
            is_sent(bus)
        proxy.restore()
        assert (bus.stats()["async"].ready, is_sent(bus)) == (0, True)


async def test_a_cancelled_dispatch_frees_its_key(make_bus, sqlite_dsn):
    bus = make_bus(store=sqlite_dsn)
    bus.setup()
    with closing(sqlite3.connect(sqlite_dsn.removeprefix("sqlite:///"))) as stalling:
        stalling.execute("BEGIN IMMEDIATE")
        sending = asyncio.create_task(bus.adispatch(Plain(), unique="k"))
        await asyncio.wait([sending], timeout=0.2)
        assert sending.cancel()
    await asyncio.wait([sending])
    assert [(await bus.adispatch(Plain(), unique="k")).status for _ in "12"] == [
        "sent",
        "duplicate",
    ]


def test_the_key_of_a_producer_killed_before_it_sent_expires(make_bus, dsn_of, sqlite_dsn):
    bus = make_bus(store=sqlite_dsn)
    bus.setup()
    with Proxy(dsn_of("redis")) as proxy:
        proxy.swallow()
        doomed = make_bus(dsn=proxy.dsn, store=sqlite_dsn)
        with forked(lambda _: is_sent(doomed, unique_for=2)) as ([child], _):
            wait_until(lambda: proxy.accepted)
            os.kill(child.pid, signal.SIGKILL)
            assert not is_sent(bus)
    wait_until(lambda: is_sent(bus), 5)


def test_it_lasts_until_a_day_past_its_due_time_or_for_unique_for(make_bus, monkeypatch):
    monkeypatch.setattr(clock, "_skipped", 0)
    bus = make_bus()
    assert is_sent(bus, delay=3600) and is_sent(bus, unique="brief", unique_for=60)
    clock.skip(86400 + 3500)
    assert (is_sent(bus), is_sent(bus, unique="brief")) == (False, True)
    clock.skip(101)
    assert is_sent(bus)


def test_a_message_that_outlived_its_key_does_not_free_its_successors(make_bus, monkeypatch):
    @handler
    def work(message: Plain): ...

    monkeypatch.setattr(clock, "_skipped", 0)
    bus = make_bus(work)
    assert is_sent(bus, unique_for=60)
    clock.skip(61)
    assert is_sent(bus, delay=3600)
    assert bus.consume(limit=1, time_limit=30).handled == 1
    assert not is_sent(bus)


def test_inline_it_is_held_while_the_handler_runs(make_bus):
    @handler
    def work(message: Plain):
        return bus.dispatch(Plain(), unique="k").status

    bus = make_bus(work, routing={})
    assert [bus.dispatch(Plain(), unique="k").result for _ in "12"] == ["duplicate"] * 2


def test_a_follow_on_can_be_unique(make_bus):
    @handler
    def work(message: Report, context: Context):
        context.dispatch(Plain(), unique="k", delay=3600)

    bus = make_bus(work)
    bus.dispatch_many([Report(), Report()])
    assert bus.consume(limit=2, time_limit=30).handled == 2
    assert bus.stats()["async"].delayed == 1
