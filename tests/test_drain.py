"""`fake.drain()`: a worker's behaviour, on the test's thread and with no waiting."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from contextvars import ContextVar
from datetime import timedelta
from itertools import pairwise

import pytest

from messenger import Batch, Chain, Context, Message, Release, Unrecoverable, clock, handler
from messenger.middleware import RateLimited, WithoutOverlapping
from messenger.testing import MessagesParked

HOUR = 3600


class Job(Message):
    n: int = 0


class Next(Message):
    n: int = 0


@pytest.fixture
def faked(make_bus):
    def make(*handlers, **settings):
        fakes.append((bus := make_bus(*handlers, **settings)).fake())
        return bus, fakes[-1]

    fakes = []
    yield make
    for fake in fakes:
        fake.restore()


def hours(times):
    return [round((later - earlier) / HOUR, 1) for earlier, later in pairwise(times)]


def test_it_runs_delays_retries_releases_and_follow_ons(faked):
    times, attempts = [clock.now()], []

    @handler(retry={"delays": ["2h", "3h"], "jitter": 0})
    def job(message: Job, context: Context):
        times.append(clock.now())
        attempts.append(context.attempt)
        context.dispatch(Next(n=len(attempts)), delay=5 * HOUR)
        if len(attempts) < 4:
            raise Release(4 * HOUR) if len(attempts) == 3 else OSError

    @handler
    async def after(message: Next):
        times.append(clock.now())

    bus, fake = faked(job, after)
    bus.dispatch(Job(), delay=HOUR)
    summary = fake.drain()
    assert (hours(times), attempts) == ([1, 2, 3, 4, 5], [1, 2, 3, 3])
    assert (summary.handled, summary.retried, summary.released) == (2, 2, 1)
    assert fake.dispatched() == [Job(), Next(n=4)]


def test_it_runs_chains_and_batches(faked):
    ran = []

    @handler
    def work(message: Job | Next):
        ran.append(message.n)
        if message.n == 3:
            raise Unrecoverable

    bus, fake = faked(work, routing={Job: "async"})
    batch = Batch([Job(n=2), Job(n=3)], allow_failures=True, finally_=Next(n=4))
    bus.dispatch(Chain([Job(n=1), batch]))
    assert fake.drain(allow_failures=True).failed == 1
    assert ran == [1, 2, 3, 4]


@pytest.mark.parametrize("on", ["handler", "transport"])
def test_a_rate_limit_is_kept_on_the_fake_clock(faked, on):
    times = []

    @handler(middleware=[RateLimited("slow")] if on == "handler" else [])
    def job(message: Job):
        times.append(clock.now())

    transport = {"dsn": "in-memory://", "rate_limiter": "slow" if on == "transport" else None}
    limits = {"slow": {"limit": 2, "per": "1h"}}
    bus, fake = faked(job, transports={"async": transport}, rate_limits=limits)
    bus.dispatch_many(Job(n=n) for n in range(6))
    fake.drain()
    assert hours(times) == [0, 1, 0, 1, 0]


def test_a_parked_message_fails_the_test_with_its_cause(faked):
    @handler
    def job(message: Job):
        if broken:
            raise KeyError("sku")

    broken, (bus, fake) = True, faked(job)
    bus.dispatch(Job())
    with pytest.raises(MessagesParked, match=r"Job, on attempt 4: KeyError: 'sku'") as raised:
        fake.drain()
    assert isinstance(raised.value.__cause__, KeyError)
    broken = False
    assert len(bus.failed.retry(all=True).replayed) == 1
    assert fake.drain().handled == 1
    fake.assert_dispatched(Job, times=1)


def test_what_is_in_a_failure_transport_stays_there(faked):
    transports = {"async": "in-memory://", "failed": "in-memory://"}
    bus, fake = faked(transports=transports, failure_transport="failed")
    bus.dispatch(Job())
    assert fake.drain(allow_failures=True).failed == 1
    assert [parked.transport for parked in bus.failed.show()] == ["async"]
    fake.assert_not_dispatched(Job, transport="failed")


def test_transports_are_drained_in_order_of_priority(faked):
    ran = []

    @handler
    def job(message: Job):
        ran.append(message.n)

    bus, fake = faked(job, transports=dict.fromkeys(["async", "high", "other"], "in-memory://"))
    for n, transport in enumerate(["async", "other", "high"]):
        bus.dispatch(Job(n=n), transport=transport)
    fake.drain("high", "async")
    assert ran == [2, 0]


def test_a_message_that_is_released_for_ever_ends_it(faked):
    @handler
    def job(message: Job):
        raise Release

    bus, fake = faked(job)
    bus.dispatch(Job())
    with pytest.raises(AssertionError, match="Job was released 1,000 times"):
        fake.drain()
    bus.dispatch_many([Job()] * 19)
    assert fake.drain(within=0).released == 20
    stats = bus.stats()["async"]
    assert (stats.ready + stats.delayed, stats.in_flight) == (20, 0)


def test_a_message_that_dispatches_itself_ends_it(faked):
    @handler
    def job(message: Job, context: Context):
        context.dispatch(message, delay=HOUR)

    bus, fake = faked(job)
    bus.dispatch(Job())
    assert fake.drain(within=timedelta(hours=3)).handled == 4
    with pytest.raises(AssertionError, match="more to do after 50 deliveries"):
        fake.drain(limit=50)


def test_the_clock_can_be_moved_by_hand(faked):
    @handler
    def job(message: Job): ...

    bus, fake = faked(job)
    bus.dispatch(Job(), delay=2 * HOUR)
    bus.cache.put("key", 1, ttl=1.5 * HOUR)
    assert (fake.drain(within=HOUR).handled, bus.cache.get("key")) == (0, 1)
    fake.advance(HOUR)
    assert (bus.cache.get("key"), fake.drain(within=0).handled) == (None, 1)


def test_a_lock_that_the_test_holds_outlasts_the_skipped_time(faked):
    @handler(middleware=[WithoutOverlapping("report", release_after=HOUR)])
    def job(message: Job): ...

    bus, fake = faked(job)
    bus.dispatch(Job())
    with bus.lock("report"):
        assert fake.drain(within=5 * HOUR).handled == 0
    assert fake.drain().handled == 1


def test_it_runs_no_schedule(faked):
    @handler
    def work(message: Job | Next): ...

    bus, fake = faked(work, schedule=[{"message": Next(), "every": "1s"}])
    bus.dispatch(Job(), delay=HOUR)
    assert fake.drain().handled == 1
    fake.assert_not_dispatched(Next)


@pytest.mark.parametrize("way", ["drain", "drain in a loop", "adrain"])
def test_a_blocking_handler_sees_the_tests_own_transaction(faked, way):
    seen, leak = [], ContextVar("leak", default=None)

    @handler(timeout=60)
    def job(message: Job):
        seen.append((threading.current_thread(), database.execute("select * from t").fetchall()))
        asyncio.run(asyncio.sleep(0))

    @handler
    async def after(message: Next):
        seen.append(leak.get())
        leak.set(message)

    async def in_a_loop():
        return await fake.adrain() if way == "adrain" else fake.drain()

    bus, fake = faked(job, after)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table t (n)")
        database.execute("insert into t values (7)")
        bus.dispatch_many([Job(), Next(), Next()])
        fake.drain() if way == "drain" else asyncio.run(in_a_loop())
    assert seen == [(threading.current_thread(), [(7,)]), None, None]


async def test_adrain_runs_async_handlers_on_the_tests_own_loop(faked):
    loops = []

    @handler
    async def job(message: Job):
        loops.append(asyncio.get_running_loop())

    bus, fake = faked(job)
    await bus.adispatch(Job(), delay=HOUR)
    await fake.adrain()
    assert loops == [asyncio.get_running_loop()]


def test_a_handlers_own_assertion_is_not_swallowed(faked):
    @handler
    def job(message: Job):
        assert message.n == 1

    bus, fake = faked(job)
    bus.dispatch(Job(n=2))
    with pytest.raises(MessagesParked, match="assert 2 == 1"):
        fake.drain()


def test_ctrl_c_in_a_handler_stops_the_test(faked):
    @handler
    def job(message: Job):
        calls.append(message)
        raise KeyboardInterrupt

    calls, (bus, fake) = [], faked(job)
    bus.dispatch(Job())
    with pytest.raises(KeyboardInterrupt):
        fake.drain(allow_failures=True)
    assert len(calls) == 1
