"""`bus.cache`, and which server is the store."""

import asyncio
import os
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel, create_model

from messenger import Bus, ConfigurationError, StoreUnavailable, clock
from support.guarded import STORES, forked, race
from support.proxy import Proxy
from support.waiting import wait_until


class Quote(BaseModel):
    cents: int
    until: datetime


QUOTE = Quote(cents=950, until=datetime(2030, 1, 1, tzinfo=UTC))


@pytest.fixture
def cache(make_bus):
    return make_bus().cache


@pytest.fixture(params=STORES)
def shared(request, make_bus, dsn_of):
    return make_bus(dsn=dsn_of(request.param), options={"lease": 1}).cache


@pytest.mark.parametrize("kind", ["memory", *STORES])
def test_each_call_does_what_it_says(make_bus, dsn_of, kind):
    cache = make_bus(store=dsn_of(kind)).cache
    assert (cache.get("k"), cache.get("k", 7), cache.has("k")) == (None, 7, False)
    assert (cache.add("k", None), cache.add("k", 1)) == (True, False)
    assert (cache.get("k", 7), cache.has("k")) == (None, True)
    assert cache.remember("k", 60, pytest.fail) is None
    cache.put("k", QUOTE, timedelta(minutes=1))
    assert (cache.pull("k"), cache.pull("k", "gone")) == (QUOTE, "gone")
    assert (cache.increment("k"), cache.increment("k", 5), cache.decrement("k", 2)) == (1, 6, 4)
    assert (cache.get("k"), cache.forget("k"), cache.forget("k")) == (4, True, False)
    assert [cache.remember_forever("k", lambda n=n: n) for n in (1, 2)] == [1, 1]
    assert cache.increment("k") == 2
    cache.put("k", "brief", 0.05)
    wait_until(lambda: not cache.has("k"))
    assert cache.add("k", "again")


async def test_each_call_has_an_asyncio_twin(cache):
    async def compute():
        return QUOTE

    assert [await cache.aadd("k", 1), await cache.aadd("k", 2), await cache.ahas("k")] == [1, 0, 1]
    assert (await cache.aincrement("k", 3), await cache.adecrement("k")) == (4, 3)
    await cache.aput("k", [1])
    assert (await cache.aget("k"), await cache.apull("k")) == ([1], [1])
    assert await cache.aremember("k", 60, compute) == QUOTE
    assert await cache.aremember_forever("k", pytest.fail) == QUOTE
    assert (await cache.aforget("k"), await cache.aremember("k", 1, lambda: 5)) == (True, 5)


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    "value",
    [
        False,
        0,
        "",
        2**80,
        1.5,
        "é🐦\0",
        "\ud800",
        "m1:x:y",
        nested(300),
        {"a": [QUOTE, {"b": QUOTE}]},
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_value_comes_back_as_it_was(cache, value):
    cache.put("k", value)
    assert (cache.get("k"), type(cache.get("k"))) == (value, type(value))


def test_keys_differ_however_long_or_odd(shared):
    keys = ["", "a", "A", "a ", "{s}/f/x", "\ud800", "%s?'", "x" * 5000, "x" * 5000 + "y"]
    assert all(shared.add(key, place) for place, key in enumerate(keys))
    assert [shared.get(key) for key in keys] == list(range(len(keys)))


def test_what_cannot_be_kept_is_refused_and_changes_nothing(cache):
    async def compute(): ...

    cache.put("k", "text")
    for error, text, call in [
        (TypeError, "not set", lambda: cache.put("k", {1})),
        (TypeError, "A key is text", lambda: cache.put(7, 1)),
        (ValueError, "16 MiB", lambda: cache.put("k", "x" * 2**24)),
        (ValueError, "duration", lambda: cache.put("k", 1, -1)),
        (ValueError, "'k'.*whole number", lambda: cache.increment("k")),
        (TypeError, "whole numbers", lambda: cache.increment("k", 0.5)),
        (TypeError, "aremember", lambda: cache.remember("other", 1, lambda: compute())),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert (cache.get("k"), cache.has("other")) == ("text", False)


def test_a_model_that_no_longer_fits_is_computed_again(cache):
    old, new = (create_model("Changed", **{name: (int, ...)}) for name in ("a", "b"))
    cache.put("k", old(a=1))
    cache.put("other", new(b=1))
    assert cache.remember("k", 60, lambda: new(b=2)) == new(b=2)


def test_a_counter_keeps_the_lifetime_that_it_started_with(cache, monkeypatch):
    monkeypatch.setattr(clock, "_skipped", 0)
    counts = []
    for _ in range(3):
        counts.append(cache.increment("k", ttl=60))
        clock.skip(40)
    assert counts == [1, 2, 1]


def test_competing_processes_add_pull_count_and_compute_once(shared):
    for n in range(10):
        shared.put(f"prize {n}", n)

    def compute():
        time.sleep(0.2)
        return [shared.increment("computed"), QUOTE]

    def compete(_):
        remembered = shared.remember("slow", 60, compute)
        added = [n for n in range(10) if shared.add(f"seat {n}", 1)]
        pulled = [n for n in range(10) if shared.pull(f"prize {n}") is not None]
        return remembered, added, pulled, [shared.increment("count") for _ in range(10)]

    remembered, *wins = zip(*race(compete), strict=True)
    assert remembered == ([1, QUOTE],) * 3
    assert [sorted(n for each in won for n in each) for won in wins] == [
        list(range(10)),
        list(range(10)),
        list(range(1, 31)),
    ]


def test_another_caller_computes_when_the_first_is_killed(make_bus, sqlite_dsn):
    cache = make_bus(dsn=sqlite_dsn, options={"lease": 1}).cache

    def die():
        cache.put("started", True)
        os.kill(os.getpid(), signal.SIGKILL)

    with forked(lambda _: cache.remember("k", 60, die)):
        wait_until(lambda: cache.has("started"))
        assert cache.remember("k", 60, lambda: "second") == "second"


async def test_a_computation_that_fails_or_is_cancelled_holds_up_nobody(cache):
    with pytest.raises(ZeroDivisionError):
        cache.remember("k", 60, lambda: 1 / 0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(cache.aremember("k", 60, asyncio.Event().wait), 0.05)
    numbers = iter(range(20))
    callers = asyncio.gather(*(cache.aremember("k", 60, numbers.__next__) for _ in range(20)))
    assert await asyncio.wait_for(callers, 10) == [0] * 20


def test_an_outage_is_an_error_and_never_a_miss(make_bus, dsn_of):
    with Proxy(dsn_of("redis")) as proxy:
        cache = make_bus(store=proxy.dsn).cache
        cache.put("k", 1)
        proxy.refuse()
        with pytest.raises(StoreUnavailable):
            cache.remember("k", 60, pytest.fail)
        proxy.restore()
        assert cache.get("k") == 1


class TestChoiceOfStore:
    @pytest.mark.parametrize("kind", STORES)
    def test_it_is_the_transports_only_server(self, make_bus, dsn_of, kind):
        dsn = dsn_of(kind)
        transports = {"rabbit": "amqp://localhost", "async": dsn, "second": dsn, "now": "sync://"}
        make_bus(transports=transports).cache.put("k", kind)
        assert make_bus(store=dsn).cache.get("k") == kind

    def test_the_setting_wins(self, make_bus, dsn_of, sqlite_dsn):
        make_bus(dsn=dsn_of("redis"), store=sqlite_dsn).cache.put("k", 1)
        assert [make_bus(dsn=d).cache.has("k") for d in (sqlite_dsn, dsn_of("redis"))] == [1, 0]

    def test_two_spellings_of_one_server_are_one(self, make_bus):
        transports = {"async": "redis://127.0.0.1", "other": "redis://127.0.0.1:6379/0"}
        assert make_bus(transports=transports).lock("k").name == "k"

    @pytest.mark.parametrize(
        ("dsns", "reason"),
        [
            (["amqp://localhost"], "no server"),
            (["amqp://localhost", "in-memory://"], "no server"),
            (["redis://127.0.0.1/0", "redis://127.0.0.1/1"], "several"),
            (["redis://127.0.0.1/0", "sqlite:///queue.db"], "several"),
        ],
    )
    def test_with_no_clear_choice_each_feature_names_the_setting(self, make_bus, dsns, reason):
        bus = make_bus(transports=dict(zip(["async", "other"], dsns, strict=False)))
        for use in (
            lambda: bus.cache,
            lambda: bus.lock("k"),
            lambda: bus.dispatch(QUOTE, unique=1),
        ):
            with pytest.raises(ConfigurationError, match=f"{reason}.*`store:`"):
                use()

    def test_a_broker_cannot_be_named_as_the_store(self, make_bus):
        with pytest.raises(ConfigurationError, match="amqp:// cannot be a store"):
            make_bus(store="amqp://localhost")

    def test_a_bus_with_no_server_says_once_that_its_locks_are_local(self, caplog, make_bus):
        assert make_bus().lock("k").acquire()
        assert Bus(store="in-memory://").lock("k").acquire(), caplog.text
        assert not caplog.text
        bus = Bus()
        assert (bus.lock("k").acquire(), bus.lock("k").acquire()) == (True, False)
        assert caplog.text.count("only this process") == 1
