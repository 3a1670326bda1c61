"""Job middleware: across real workers on each store, and then its finer points in one process."""

import asyncio
import threading
import time
from contextlib import suppress
from itertools import pairwise

import pytest

from messenger import (
    ConfigurationError,
    Context,
    Discard,
    Release,
    StoreUnavailable,
    clock,
    handler,
)
from messenger.middleware import (
    Idempotent,
    RateLimited,
    Skip,
    ThrottlesExceptions,
    WithoutOverlapping,
)
from support.guarded import (
    BREAKER_WINDOW,
    STORES,
    Call,
    Charge,
    Plain,
    Report,
    Shipment,
    configure,
    most_in_a_window,
    start_workers,
)
from support.jobs import Job
from support.proxy import Proxy
from support.waiting import wait_until

LIMITS = {"carrier": {"limit": 2, "per": 0.2}}


def runs_of(project, key):
    return [run for run in project.runs() if run["key"] == key]


def wait_for(project, key, count):
    wait_until(lambda: len(runs_of(project, key)) >= count, 60, lambda: str(project.runs()))
    return runs_of(project, key)


def wait_until_drained(bus):
    def is_empty():
        stats = bus.stats()["async"]
        return not (stats.ready or stats.delayed or stats.in_flight)

    wait_until(is_empty)


@pytest.mark.parametrize("kind", STORES)
def test_competing_workers_obey_every_guard(project, dsn_of, kind):
    bus = configure(project, dsn_of(kind), limit=5, per="400ms")
    bus.setup()
    start_workers(project, 2, "--concurrency", 2)
    for number in range(1, 16):
        bus.dispatch(Shipment(number=number, key="limited"))
    for number in range(1, 7):
        bus.dispatch(Report(number=number, key="apart", seconds=0.05))
        bus.dispatch(Charge(number=number, key="once", seconds=0.1))

    numbers = [run["number"] for run in wait_for(project, "apart", 12)]
    assert numbers[1::2] == [-number for number in numbers[::2]]
    times = [run["time"] for run in wait_for(project, "limited", 15)]
    assert most_in_a_window(times, 0.3) <= 5
    wait_until_drained(bus)
    assert len(runs_of(project, "once")) == 2
    assert ({run["attempt"] for run in project.runs()}, bus.stats()["async"].failed) == ({1}, 0)
    assert len({run["pid"] for run in project.runs()}) == 2

    bus.dispatch_many(Call(key="broken") for _ in range(3))
    wait_until(lambda: bus.stats()["async"].failed == 3)
    project.open_gate()
    bus.dispatch_many(Call(key="mended") for _ in range(4))
    opened = runs_of(project, "broken")[-1]["time"]
    assert min(run["time"] for run in wait_for(project, "mended", 8)) >= opened + BREAKER_WINDOW


@pytest.mark.parametrize("kind", STORES)
def test_a_killed_workers_locks_come_free_and_its_work_is_not_marked_done(project, dsn_of, kind):
    bus = configure(project, dsn_of(kind), options={"lease": "1s"})
    bus.dispatch(Report(key="report", waits_for_gate=True))
    bus.dispatch(Charge(key="charge", waits_for_gate=True))
    worker = project.start_worker()
    project.wait_for_runs(2)
    assert bus.lock("report:report").is_locked()
    worker.process.kill()
    worker.process.wait()
    assert bus.lock("report:report", 0.01).acquire(wait=1.5)
    project.open_gate()
    bus.dispatch(Charge(key="charge"))
    assert bus.consume(stop_when_empty=True, time_limit=30).failed == 0
    for key in ("report", "charge"):
        assert [run["number"] for run in runs_of(project, key)] == [1, 1, -1]


@pytest.mark.parametrize("kind", ["redis", "postgres", "mysql"])
def test_while_the_store_is_down_messages_wait(project, dsn_of, kind):
    with Proxy(dsn_of(kind)) as proxy:
        bus = configure(project, dsn_of("sqlite"), store=proxy.dsn)
        project.open_gate()
        bus.dispatch(Plain(key="plain"))
        worker = project.start_worker()
        wait_for(project, "plain", 2)
        proxy.refuse()
        guarded = [Report(number=1), Charge(number=2), Shipment(number=3), Call(number=4)]
        ids = [bus.dispatch(message).id for message in guarded]
        bus.dispatch(Plain(key="plain"))
        for id in ids:
            worker.wait_for_log(f"id={id} attempt=1")
        wait_for(project, "plain", 4)
        assert (runs_of(project, "a"), "StoreUnavailable" in worker.log()) == ([], True)
        proxy.restore()
        runs = wait_for(project, "a", 7)
    assert sorted(run["number"] for run in runs) == [-4, -2, -1, 1, 2, 3, 4]
    assert ({run["attempt"] for run in runs}, bus.stats()["async"].failed) == ({1}, 0)


def guarded(*middleware, work=lambda message: None, **options):
    """A handler, and the numbers that it has been called with."""
    seen = []

    @handler(middleware=middleware, **options)
    def guarded_handler(message: Plain):
        seen.append(message.number)
        return work(message)

    return guarded_handler, seen


def drain(bus, **options):
    summary = bus.consume(stop_when_empty=True, time_limit=30, **options)
    assert summary.reason == "nothing left to do"
    return summary


def fail(message):
    raise ValueError


def test_an_outage_during_the_handler_repeats_no_work_and_spends_no_attempt(make_bus, dsn_of):
    attempts = []

    def cut_off(message):
        proxy.refuse()
        threading.Timer(0.2, proxy.restore).start()

    @handler
    def use_the_cache(message: Report, context: Context):
        attempts.append(context.attempt)
        if len(attempts) == 1:
            cut_off(message)
        bus.cache.get("k")

    charge, seen = guarded(Idempotent("{key}"), WithoutOverlapping(), work=cut_off)
    with Proxy(dsn_of("redis")) as proxy:
        bus = make_bus(charge, use_the_cache, store=proxy.dsn, retry={"max_retries": 0})
        bus.dispatch_many([Plain(), Plain(), Report()])
        assert drain(bus, concurrency=1).failed == 0
        proxy.refuse()
        with pytest.raises(StoreUnavailable):
            bus.handle(Plain(key="inline"))
    assert (seen, attempts) == ([1], [1, 1])


def test_a_handler_that_met_an_outage_does_not_run_again_until_it_is_over(make_bus, dsn_of):
    charges = []

    @handler
    def charge_and_count(message: Report):
        charges.append(message)
        if len(charges) == 1:
            proxy.refuse()
        bus.cache.increment("charges")

    with Proxy(dsn_of("redis")) as proxy:
        bus = make_bus(charge_and_count, store=proxy.dsn)
        bus.dispatch(Report())
        assert (bus.consume(limit=3, time_limit=30).released, len(charges)) == (3, 1)
        proxy.restore()
        assert (bus.consume(limit=1, time_limit=30).handled, len(charges)) == (1, 2)


@pytest.mark.parametrize("make", [WithoutOverlapping, Idempotent, lambda _: RateLimited("once")])
def test_two_guards_that_come_to_one_key_do_not_wait_for_each_other(make_bus, make):
    work, seen = guarded(make("account:{key}"), make("account:a"))
    transport = {"dsn": "in-memory://", "rate_limiter": "once"}
    limits = {"once": {"limit": 1, "per": 3600}}
    bus = make_bus(work, transports={"async": transport}, rate_limits=limits)
    bus.dispatch(Plain(key="a"))
    assert (bus.consume(limit=1, time_limit=30).handled, seen) == (1, [1])
    assert not bus.lock("account:a").is_locked()


class TestWithoutOverlapping:
    def test_a_message_runs_soon_after_its_lock_comes_free_and_others_pass_it(self, make_bus):
        times = []
        work, seen = guarded(
            WithoutOverlapping("report:{key}"), work=lambda _: times.append(time.monotonic())
        )
        bus = make_bus(work, retry={"max_retries": 0})
        lock = bus.lock("report:a")
        assert lock.acquire()
        bus.dispatch_many([Plain(number=1), Plain(number=2, key="b")])
        assert bus.consume(limit=2, time_limit=30, concurrency=1).released == 1
        lock.release()
        freed = time.monotonic()
        bus.consume(limit=1, time_limit=30)
        assert (seen, times[1] - freed < 1.5) == ([2, 1], True)

    def test_release_after_is_how_long_it_stays_away(self, make_bus, monkeypatch):
        monkeypatch.setattr(clock, "_skipped", 0)
        work, seen = guarded(WithoutOverlapping("k", release_after=60))
        bus = make_bus(work)
        bus.dispatch(Plain())
        with bus.lock("k"):
            bus.consume(time_limit=0.2)
        clock.skip(50)
        assert bus.stats()["async"].delayed == 1
        clock.skip(11)
        assert (drain(bus).handled, seen) == (1, [1])

    def test_the_lock_is_renewed_while_a_handler_blocks_the_loop(self, make_bus):
        @handler(middleware=[WithoutOverlapping("k", expire_after=0.6)])
        async def work(message: Plain):
            assert not bus.lock("k").acquire(wait=1)

        bus = make_bus(work, retry={"max_retries": 0})
        bus.dispatch(Plain())
        assert (drain(bus).handled, bus.lock("k").is_locked()) == (1, False)

    @pytest.mark.parametrize("error", [ValueError, Discard, Release, KeyboardInterrupt])
    def test_any_ending_frees_the_lock(self, make_bus, error):
        def work(message):
            raise error

        bus = make_bus(guarded(WithoutOverlapping("k"), work=work)[0])
        with suppress(error):
            bus.handle(Plain())
        assert not bus.lock("k").is_locked()

    async def test_inline_it_waits_in_place(self, make_bus):
        def work(message):
            time.sleep(0.01)
            seen.append(-message.number)

        report, seen = guarded(WithoutOverlapping(), work=work)
        bus = make_bus(report)
        await asyncio.gather(*(bus.ahandle(Plain(number=n)) for n in range(1, 5)))
        assert (len(seen), seen[1::2]) == (8, [-number for number in seen[::2]])


class TestIdempotent:
    def test_each_handler_skips_an_id_that_it_has_done_until_the_ttl(self, make_bus, monkeypatch):
        monkeypatch.setattr(clock, "_skipped", 0)
        (one, first), (other, second) = (guarded(Idempotent(ttl=60), name=name) for name in "ab")
        bus = make_bus(one, other, routing={})
        statuses = [bus.dispatch(Plain(), id=id).status for id in "xxy"]
        clock.skip(61)
        statuses.append(bus.dispatch(Plain(), id="x").status)
        assert statuses == ["handled", "skipped", "handled", "handled"]
        assert first == second == [1, 1, 1]

    def test_a_failure_is_not_done_even_under_middleware_that_retries_or_hides_it(self, make_bus):
        async def try_twice(envelope, call_next):
            for _ in range(2):
                with suppress(ValueError):
                    return await asyncio.wait_for(call_next(envelope), 10)
            return envelope

        work, seen = guarded(try_twice, Idempotent("{key}"), work=fail)
        bus = make_bus(work)
        bus.handle(Plain(number=1))
        bus.handle(Plain(number=2))
        assert seen == [1, 1, 2, 2]

    def test_it_is_not_done_while_a_follow_on_is_unsent(self, make_bus):
        @handler(middleware=[Idempotent()])
        def work(message: Report, context: Context):
            context.dispatch(Plain(number=context.attempt), transport=())

        def fail_at_first(message):
            assert message.number > 1

        follow, seen = guarded(work=fail_at_first)
        bus = make_bus(work, follow)
        bus.dispatch(Report())
        assert (drain(bus).handled, seen) == (1, [1, 2])

    def test_two_types_of_message_do_not_share_a_key(self, make_bus):
        seen = []

        @handler(middleware=[Idempotent(lambda message: 7)])
        def note(message: Plain | Job):
            seen.append(type(message))

        bus = make_bus(note)
        for message in (Plain(number=1), Job(number=1), Job(number=2)):
            bus.handle(message)
        assert seen == [Plain, Job]

    async def test_a_caller_cancelled_after_the_handler_holds_the_key_no_longer(self, make_bus):
        is_stuck = asyncio.Event()

        @handler(priority=-1)
        async def stick(message: Plain):
            if not is_stuck.is_set():
                is_stuck.set()
                await asyncio.Event().wait()

        work, seen = guarded(Idempotent("{key}"))
        bus = make_bus(work, stick, options={"lease": 1})
        first = asyncio.create_task(bus.ahandle(Plain(number=1)))
        await is_stuck.wait()
        first.cancel()
        await asyncio.wait_for(bus.ahandle(Plain(number=2)), 10)
        assert seen == [1, 2]


class TestThrottlesExceptions:
    @pytest.fixture(autouse=True)
    def _own_clock(self, monkeypatch):
        monkeypatch.setattr(clock, "_skipped", 0)

    def outcomes(self, make_bus, breaker, steps):
        """Each step is a message's key, `ok` or an error's name, or else seconds to skip."""

        def work(message):
            if message.key != "ok":
                raise {"value": ValueError, "key": KeyError}[message.key]

        call, seen = guarded(breaker, work=work)
        bus = make_bus(call, retry={"max_retries": 0})
        for number, step in enumerate(steps):
            if isinstance(step, str):
                bus.dispatch(Plain(number=number, key=step))
                wait_until(lambda: bus.consume(time_limit=0.03) and not bus.stats()["async"].ready)
            else:
                clock.skip(step)
        return bus, seen

    def test_it_opens_for_one_window_and_the_wait_spends_no_attempt(self, make_bus):
        bus, seen = self.outcomes(
            make_bus, ThrottlesExceptions(2, 100), ["value", "value", "ok", 90, "ok"]
        )
        assert seen == [0, 1]
        clock.skip(16)
        assert (drain(bus).handled, bus.stats()["async"].failed) == (2, 2)

    def test_a_success_or_time_clears_the_count_and_other_errors_do_not_add(self, make_bus):
        steps = ["value", "ok", "value", 101, "value", "key", "key", "ok"]
        _, seen = self.outcomes(make_bus, ThrottlesExceptions(2, 100, when=ValueError), steps)
        assert seen == [0, 1, 2, 4, 5, 6, 7]

    def test_each_key_has_its_own(self, make_bus):
        breaker = ThrottlesExceptions(1, 100, key="{key}")
        assert self.outcomes(make_bus, breaker, ["value", "ok", "value"])[1] == [0, 1]

    def test_backoff_is_the_least_delay_of_a_retry(self, make_bus):
        call, seen = guarded(ThrottlesExceptions(5, 600, backoff=60), work=fail)
        bus = make_bus(call)
        bus.dispatch(Plain())
        assert bus.consume(limit=1, time_limit=30).retried == 1
        clock.skip(50)
        assert bus.stats()["async"].delayed == 1
        clock.skip(11)
        assert (bus.consume(limit=1, time_limit=30).retried, seen) == (1, [1, 1])

    def test_inline_it_waits_in_place(self, make_bus):
        bus = make_bus(guarded(ThrottlesExceptions(1, 0.2), work=fail)[0])
        started = time.monotonic()
        for _ in range(2):
            with pytest.raises(ValueError):
                bus.handle(Plain())
        assert time.monotonic() - started >= 0.2


async def is_even(message):
    return message.number % 2 == 0


@pytest.mark.parametrize(
    "skip",
    [
        Skip(when=is_even),
        Skip(when=lambda message: is_even(message)),
        Skip(unless=lambda message: message.number % 2),
    ],
)
def test_skip_drops_a_message_without_failing_it(make_bus, skip):
    work, seen = guarded(skip)
    bus = make_bus(work, dsn="in-memory://")
    bus.dispatch_many(Plain(number=n) for n in range(4))
    assert (drain(bus).failed, sorted(seen)) == (0, [1, 3])
    assert bus.dispatch(Plain(number=2), transport=()).status == "skipped"


@pytest.mark.parametrize("place", ["handler", "bus"])
def test_a_users_middleware_releases_and_discards_with_no_attempt_spent(make_bus, place):
    visits = []

    async def screen(envelope, call_next):
        if envelope.received:
            if envelope.message.number == 2:
                raise Discard
            visits.append((time.monotonic(), envelope.attempt))
            if len(visits) < 4:
                raise Release(delay=0.03)
        return await call_next(envelope)

    work, seen = guarded(*[screen] * (place == "handler"))
    bus = make_bus(work, middleware=[screen] * (place == "bus"), retry={"max_retries": 0})
    bus.dispatch_many([Plain(number=1), Plain(number=2)])
    assert (drain(bus).failed, seen, [attempt for _, attempt in visits]) == (0, [1], [1] * 4)
    assert all(later - earlier >= 0.03 for (earlier, _), (later, _) in pairwise(visits))


class TestStartUp:
    @pytest.mark.parametrize(
        "guard", [WithoutOverlapping(), Idempotent, ThrottlesExceptions(), RateLimited("carrier")]
    )
    def test_a_guard_with_no_store_names_the_setting(self, make_bus, guard):
        with pytest.raises(ConfigurationError, match=r"guarded_handler needs a store.*`store:`"):
            make_bus(guarded(guard)[0], dsn="amqp://localhost", rate_limits=LIMITS)

    @pytest.mark.parametrize(
        ("make", "text"),
        [
            (lambda: WithoutOverlapping("x:{numbr}"), "no field of Plain. Did you mean 'number'"),
            (lambda: WithoutOverlapping("x:{number"), "is broken"),
            (lambda: WithoutOverlapping("x:{}"), "no field"),
            (lambda: WithoutOverlapping(release_after=-1), "release_after cannot be used"),
            (lambda: Idempotent(is_even), "plain function"),
            (lambda: Idempotent(7), "neither a template"),
            (lambda: Idempotent(ttl=0), "remember nothing"),
            (lambda: RateLimited("carier"), "Did you mean 'carrier'"),
            (lambda: ThrottlesExceptions(0), "1 to 10,000"),
            (lambda: ThrottlesExceptions(window="10"), "needs a unit"),
            (lambda: ThrottlesExceptions(when=[ValueError]), "a tuple of them"),
            (lambda: Skip(when=True), "one function"),
        ],
    )
    def test_a_mistake_is_named(self, make_bus, make, text):
        with pytest.raises(ConfigurationError, match=text):
            make_bus(guarded(make())[0], rate_limits=LIMITS)

    def test_a_guard_in_the_file_stands_around_every_handler(self, project):
        middleware = [{"messenger.middleware.Idempotent": {"ttl": "1h"}}]
        bus = configure(project, "in-memory://", middleware=middleware)
        for message in (Plain(), Plain(), Shipment(number=2), Shipment(number=2)):
            bus.dispatch(message, id="same")
        drain(bus, concurrency=1)
        assert [run["number"] for run in project.runs()] == [1, -1, 2]
