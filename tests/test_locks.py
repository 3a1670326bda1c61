"""`bus.lock`, between real processes."""

import asyncio
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from messenger import LockTimeout, StoreUnavailable, clock
from support.guarded import STORES, forked, race
from support.proxy import Proxy
from support.waiting import wait_until

LEASE = 1.5


@pytest.fixture(params=STORES)
def bus(request, make_bus, dsn_of):
    return make_bus(dsn=dsn_of(request.param), options={"lease": LEASE})


def test_competing_processes_never_hold_it_together(bus):
    def add_slowly(_):
        for _ in range(10):
            with bus.lock("sum"):
                seen = bus.cache.get("sum", 0)
                time.sleep(0.002)
                bus.cache.put("sum", seen + 1)

    race(add_slowly)
    assert (bus.cache.get("sum"), bus.lock("sum").is_locked()) == (30, False)


def test_only_the_owner_or_the_holder_of_its_token_can_release_it(bus):
    lock = bus.lock("k", 60)
    assert (lock.acquire(), lock.acquire()) == (True, False)

    def meddle(_):
        other = bus.lock("k", 60)
        return other.acquire(), other.refresh(), other.release(), other.is_locked()

    def take_over(_):
        with bus.lock("k", 60, token=lock.token, wait=0):
            return bus.lock("k").acquire()

    assert race(meddle, 1) == [(False, False, False, True)]
    assert race(take_over, 1) == [False]
    assert (lock.is_locked(), lock.release()) == (False, False)


def test_it_lasts_while_its_process_lives_and_a_lease_longer_at_most(bus):
    def hold(_):
        with bus.lock("k"):
            time.sleep(60)

    with bus.lock("renewed in the parent"), forked(hold) as ([child], _):
        wait_until(bus.lock("k").is_locked)
        assert not bus.lock("k").acquire(wait=1.2 * LEASE)
        child.kill()
        child.join()
        assert bus.lock("k", 1).acquire(wait=LEASE + 0.5)


def test_a_forked_child_does_not_keep_its_parents_lock_alive(make_bus, sqlite_dsn):
    bus = make_bus(dsn=sqlite_dsn, options={"lease": 1})
    lock = bus.lock("k")
    assert lock.acquire()

    def wait_for_it(_):
        with bus.lock("another"):
            return bus.lock("k").acquire(wait=20)

    with forked(wait_for_it) as (_, results):
        lock.let_expire()
    assert results == [True]


def test_a_lifetime_ends_it_unless_refreshed(make_bus, monkeypatch):
    monkeypatch.setattr(clock, "_skipped", 0)
    first, second = map(make_bus().lock, ["k", "k"], [60, 60], strict=True)
    assert first.acquire()
    clock.skip(50)
    assert first.refresh()
    clock.skip(50)
    assert not second.acquire()
    clock.skip(11)
    assert second.acquire()
    assert (first.refresh(), first.release(), second.release()) == (False, False, True)


def test_with_waits_as_long_as_it_is_told_and_releases_on_an_error(make_bus):
    bus = make_bus()
    with pytest.raises(ZeroDivisionError), bus.lock("k"):
        with pytest.raises(LockTimeout, match="'k' was still taken after 50ms"):
            bus.lock("k", wait=0.05).__enter__()
        raise ZeroDivisionError
    lock = bus.lock("k")
    assert lock.acquire()
    threading.Timer(0.05, lock.release).start()
    assert bus.lock("k", 1).acquire(wait=True)
    with pytest.raises(ValueError, match="over zero"):
        bus.lock("k", 0)


async def test_tasks_take_turns(make_bus, sqlite_dsn):
    bus, inside = make_bus(store=sqlite_dsn), []

    async def visit():
        async with bus.lock("k") as lock:
            inside.append("in")
            assert (await lock.ais_locked(), await lock.arefresh()) == (True, True)
            inside.append("out")

    await asyncio.gather(*(visit() for _ in range(5)))
    assert inside == ["in", "out"] * 5


async def test_a_cancelled_acquire_leaves_it_free(make_bus, sqlite_dsn):
    bus = make_bus(store=sqlite_dsn)
    bus.setup()
    with closing(sqlite3.connect(sqlite_dsn.removeprefix("sqlite:///"))) as stalling:
        stalling.execute("BEGIN IMMEDIATE")
        acquiring = asyncio.create_task(bus.lock("k", 3600).aacquire())
        await asyncio.wait([acquiring], timeout=0.2)
        assert acquiring.cancel()
    await asyncio.wait([acquiring])
    assert await bus.lock("k", 1).aacquire()


def test_an_outage_grants_no_lock_and_fails_no_finished_work(make_bus, dsn_of, caplog):
    with Proxy(dsn_of("redis")) as proxy:
        bus = make_bus(store=proxy.dsn, options={"lease": 1})
        with bus.lock("k"):
            proxy.refuse()
        assert "left to expire" in caplog.text
        with pytest.raises(StoreUnavailable):
            bus.lock("other").acquire()
        proxy.restore()
        assert bus.lock("k", 1).acquire(wait=5)
