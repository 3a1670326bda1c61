"""Rate limits: at the handlers of real workers, and the limiter itself on a clock that skips."""

import asyncio
import heapq
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from messenger import Bus, ConfigurationError, clock, handler
from messenger.middleware import RateLimited
from support.guarded import Plain, Shipment, configure, most_in_a_window, start_workers
from support.waiting import wait_until

# A busy machine can stop a process between its count and its handler's look at the clock.
STALL = 0.1


def test_a_backlog_takes_about_two_deliveries_each(project, dsn_of):
    limit, per, count = 100, 0.5, 1000
    bus = configure(project, dsn_of("redis"), limit, "500ms")
    workers = start_workers(project, 3)
    bus.dispatch_many(Shipment(number=n) for n in range(1, count + 1))
    bus.dispatch(Plain(number=0))
    runs = project.wait_for_runs(count + 2)
    numbers = [run["number"] for run in runs]
    times = [run["time"] for run in runs if run["number"]]
    assert sorted(numbers) == [0, *range(count + 1)]
    assert {run["attempt"] for run in runs} == {1}
    assert most_in_a_window(times, per - STALL) <= limit
    # The best stretch and not the whole, which takes longer on a busy machine.
    assert most_in_a_window(times, 2 * per) > 1.5 * limit
    assert sum(worker.log().count(" released ") for worker in workers) < 1.2 * count


def test_a_backlog_that_waits_for_a_limit_holds_up_no_other_type(project, dsn_of):
    bus = configure(project, dsn_of("redis"), 2, "1m")
    bus.dispatch_many(Shipment(number=n) for n in range(1, 201))
    bus.dispatch(Plain(number=0))
    start_workers(project, 1)
    wait_until(lambda: any(run["number"] == 0 for run in project.runs()))
    assert len({run["number"] for run in project.runs()}) <= 3


def test_a_transports_limit_holds_across_workers_for_all_its_messages(project, dsn_of):
    transport = {"dsn": dsn_of("sqlite"), "rate_limiter": "carrier"}
    bus = configure(project, None, 5, "400ms", transports={"async": transport})
    start_workers(project, 2, "--concurrency", 2)

    def runs_of_both_workers():  # One may fetch a whole lot before the other looks.
        before = len(project.runs())
        bus.dispatch_many(Plain(number=n) for n in range(1, 21))
        runs = [run for run in project.wait_for_runs(before + 40) if run["number"] > 0]
        return len({run["pid"] for run in runs}) == 2 and runs

    runs = wait_until(runs_of_both_workers)
    assert most_in_a_window([run["time"] for run in runs], 0.4 - STALL) <= 5
    assert {run["attempt"] for run in runs} == {1}


def test_a_transports_limit_is_checked_at_start_up(make_bus):
    limits = {"carrier": {"limit": 1, "per": 1}}
    for name, text in (("carier", "Did you mean 'carrier'"), ("carrier", "`store:`")):
        transport = {"dsn": "amqp://localhost", "rate_limiter": name}
        with pytest.raises(ConfigurationError, match=text):
            make_bus(transports={"async": transport}, rate_limits=limits)


def limited(make_bus, *guards, **limits):
    starts = []

    @handler(middleware=guards)
    async def ship(message: Shipment):
        starts.append((time.monotonic(), message.key))

    limits = {name: {"limit": limit, "per": per} for name, (limit, per) in limits.items()}
    return make_bus(ship, rate_limits=limits, retry={"max_retries": 0}), starts


def test_each_key_has_the_whole_allowance(make_bus):
    bus, starts = limited(make_bus, RateLimited("each", key="{key}"), each=(2, 3600))
    bus.dispatch_many(Shipment(key=key) for key in "aaabbbc")
    assert bus.consume(limit=7, time_limit=30).handled == 5
    assert sorted(key for _, key in starts) == list("aabbc")


def test_a_wait_for_an_inner_limit_uses_none_of_an_outer_one(make_bus):
    guards = RateLimited("all"), RateLimited("each", key="{key}")
    bus, starts = limited(make_bus, *guards, all=(3, 3600), each=(1, 3600))
    bus.dispatch_many(Shipment(key=key) for key in "aab")
    bus.consume(limit=3, time_limit=30, concurrency=1)
    assert [key for _, key in starts] == ["a", "b"]
    limiter = bus.application.rate_limits["all"]
    assert [bool(limiter.ask(limiter.key(""), turn=0).wait) for _ in "12"] == [False, True]


async def test_inline_it_waits_in_place_and_stacked_limits_all_hold(make_bus):
    guards = RateLimited("all"), RateLimited("each", key="{key}")
    bus, starts = limited(make_bus, *guards, all=(1, 0.25), each=(1, 0.5))
    await asyncio.gather(*(bus.ahandle(Shipment(key=key)) for key in "aabc"))
    assert most_in_a_window([moment for moment, _ in starts], 0.25 - STALL) == 1
    assert most_in_a_window([moment for moment, key in starts if key == "a"], 0.5 - STALL) == 1
    assert len(starts) == 4


def simulate(limit, per, gaps, lateness, stalls):
    """Messages arrive, and come back late. Some are held up once they have been counted."""
    now = [1e9]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("now", "ticks"):
            patch.setattr(clock, name, lambda: now[0])
        bus = Bus(rate_limits={"it": {"limit": limit, "per": per}})
        limiter, starts, asks, due, moment = bus.application.rate_limits["it"], [], 0, [], now[0]
        for number, gap in enumerate(gaps):
            due.append((moment := moment + gap * per, number, None, None))
        while due:
            now[0], number, turn, unused = heapq.heappop(due)
            verdict, asks = limiter.ask(limiter.key(""), turn, unused), asks + 1
            assert asks < 100 * len(gaps)
            if verdict.wait:
                late = lateness[asks % len(lateness)] + 1e-6
                heapq.heappush(due, (now[0] + verdict.wait + late, number, verdict.turn, None))
            elif stall := stalls.pop(number, None):
                heapq.heappush(due, (now[0] + stall * per, number, verdict.turn, verdict))
            else:
                starts.append(now[0])
    return starts, asks


LIMITS, PERIODS = st.integers(1, 12), st.sampled_from([0.1, 1, 60, 86400])


@settings(max_examples=120)
@given(
    LIMITS,
    PERIODS,
    st.lists(st.just(0) | st.floats(0, 0.3) | st.floats(0, 3), min_size=20, max_size=60),
    st.lists(st.floats(0, 0.05) | st.floats(0, 10), min_size=1, max_size=7),
    st.dictionaries(st.integers(0, 59), st.floats(0.01, 3)),
)
def test_no_window_holds_more_than_the_limit_and_all_get_through(limit, per, gaps, late, stalls):
    starts, _ = simulate(limit, per, gaps, late, stalls)
    assert len(starts) == len(gaps)
    assert most_in_a_window(starts, per) <= limit


@pytest.mark.parametrize(("limit", "per"), [(50, 1), (1, 1), (7, 60), (300, 3600)])
def test_a_backlog_uses_nearly_the_whole_allowance_and_asks_twice(limit, per):
    starts, asks = simulate(limit, per, [0] * 1000, [0, 0.004, 0.001], {})
    assert most_in_a_window(starts, per) == limit
    assert starts[-1] - starts[0] <= 1.07 * per * (999 // limit)
    assert asks <= 2000


def test_the_allowance_is_used_while_those_with_turns_are_stuck_behind_a_backlog():
    starts, _ = simulate(10, 1, [0.005] * 2000, [10], {})
    assert sum(start < starts[0] + 10 for start in starts) >= 90
    assert most_in_a_window(starts, 1) == 10
