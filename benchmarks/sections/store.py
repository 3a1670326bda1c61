"""The cache and locks beside the bare driver, and job middleware beside none. About 2 minutes."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import count
from statistics import median
from time import perf_counter, process_time
from typing import Any

import psycopg
import pymysql
import redis
import redis.asyncio
import uvloop
from yarl import URL

from benchmarks.bench import Bench, Cell, Figures
from benchmarks.job import TITLES, Job
from benchmarks.report import number, spread, table
from benchmarks.trial import Trial, require
from messenger import Bus, Message, handler
from messenger.loops import run_without_loop
from messenger.middleware import (
    Idempotent,
    RateLimited,
    Skip,
    ThrottlesExceptions,
    WithoutOverlapping,
)

STORES = ("redis", "sqlite", "postgres", "mysql")
PACES = ("blocking", "asyncio")
CALLS = ("get", "put", "add", "increment", "pull", "remember", "lock")
GUARDS = {
    "plain": [],
    "Skip": [Skip(when=lambda message: message.number < 0)],
    "ThrottlesExceptions": [ThrottlesExceptions()],
    "WithoutOverlapping": [WithoutOverlapping("{number}")],
    "Idempotent": [Idempotent()],
    "RateLimited": [RateLimited("ample")],
    "unique": [],
}
TARGET = 1.5
SLICES = 5
VALUE = "x" * 100


def run(bench: Bench) -> Iterator[str]:
    calls = {
        (store, pace): Cell(
            f"calls-{pace}",
            Job(store, bench.scaled(0.1 if store == "redis" else 0.03)),
            partial(in_a_process, "time_calls", pace),
        )
        for store in STORES
        for pace in PACES
    }
    bench.measure(calls.values())
    for pace in PACES:
        yield table(
            [f"A call, {pace}: µs, the bare driver's µs, ratio", *map(TITLES.get, STORES)],
            (
                [f"`{call}`", *(_beside_bare(calls[store, pace], call) for store in STORES)]
                for call in CALLS
                if any(calls[store, pace].rounds for store in STORES)
            ),
        )

    guards = {
        (store, guard): Cell(
            f"guard-{guard}",
            Job(store, bench.scaled(0.2 if store == "redis" else 0.1)),
            partial(in_a_process, "time_guard", guard),
        )
        for store in STORES
        for guard in GUARDS
    }
    bench.measure(guards.values(), rounds=1)
    rows = [(f"Consume, {guard}", guard, "consume") for guard in GUARDS]
    rows += [(f"`dispatch`, {guard}", guard, "dispatch") for guard in ("plain", "unique")]
    yield table(
        ["Messages a second", *map(TITLES.get, STORES)],
        (
            [label, *(spread(guards[store, guard].values(figure)) for store in STORES)]
            for label, guard, figure in rows
            if any(guards[store, guard].rounds for store in STORES)
        ),
    )


def in_a_process(function: str, argument: str, trial: Trial) -> Figures:
    return trial.call(f"sections.store:{function}", argument)


def _beside_bare(cell: Cell, call: str) -> str:
    if not cell.rounds:
        return ""
    ours, bare = (median(cell.values(f"{call}_{side}_us")) for side in ("ours", "bare"))
    ratio = f"{ours / bare:.2f}x"
    shown = ratio if ours <= TARGET * bare else f"**{ratio}, missed**"
    return f"{number(ours)}, {number(bare)}, {shown}"


# The rest runs in the measured process.

Calls = dict[str, Callable[[str], Any]]


def time_calls(pace: str) -> Figures:
    job = Job.from_environment()
    with _bus(job) as bus:
        timing = _time_calls(job, bus, pace == "asyncio")
        return uvloop.run(timing) if pace == "asyncio" else run_without_loop(timing)


async def _time_calls(job: Job, bus: Bus, is_async: bool) -> Figures:
    """The two sides take turns, in slices, so that a machine that drifts favours neither."""
    bare = await (_bare_redis if job.backend == "redis" else _bare_sql)(job, is_async)
    sides = {"ours": _ours(bus, is_async), "bare": bare}
    each, totals = max(job.count // SLICES, 1), Counter[str]()
    for turn in range(SLICES + 1):
        for call in CALLS:
            for side, calls in sides.items():
                keys = [f"{side}{turn}-{n}" for n in range(each)]
                keys = keys if call in ("add", "pull") else [f"{side}-{_KEYS[call]}"] * each
                if not turn and call == "get":
                    await _each(calls["put"], keys[:1], is_async)
                wall, cpu = perf_counter(), process_time()
                answers = await _each(calls[call], keys, is_async)
                if turn:  # The first warms up.
                    totals[f"{call}_{side}_us"] += perf_counter() - wall
                    totals[f"{call}_{side}_cpu_us"] += process_time() - cpu
                require(call == "put" or all(answers), f"A {call} of {side} did nothing.")
    return {name: total / (each * SLICES) * 1e6 for name, total in totals.items()}


_KEYS = {"get": "value", "put": "value", "remember": "value", "increment": "n", "lock": "lock"}


async def _each(call: Callable[[str], Any], keys: list[str], is_async: bool) -> list[Any]:
    return [await call(key) for key in keys] if is_async else list(map(call, keys))


def _ours(bus: Bus, is_async: bool) -> Calls:
    def lock(key: str) -> bool:
        with bus.lock(key):
            return True

    async def alock(key: str) -> bool:
        async with bus.lock(key):
            return True

    arguments = {"put": (VALUE, 600), "add": (VALUE, 600), "remember": (600, str)}

    def of_cache(name: str) -> Callable[[str], Any]:
        method, rest = "a" * is_async + name, arguments.get(name, ())
        return lambda key: getattr(bus.cache, method)(key, *rest)

    return {name: of_cache(name) for name in CALLS} | {"lock": alock if is_async else lock}


def _with_lock(calls: Calls, release: Callable[[str], Any], is_async: bool) -> Calls:
    async def alock(key: str) -> Any:
        return await calls["add"](key) and await release(key)

    lock = alock if is_async else lambda key: calls["add"](key) and release(key)
    return calls | {"remember": calls["get"], "lock": lock}


async def _bare_redis(job: Job, is_async: bool) -> Calls:
    client = (redis.asyncio if is_async else redis).Redis.from_url(job.url)
    release = client.register_script(
        "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end"
    )
    calls: Calls = {
        "get": lambda key: client.get(job.name + key),
        "put": lambda key: client.set(job.name + key, VALUE, px=600_000),
        "add": lambda key: client.set(job.name + key, VALUE, px=600_000, nx=True),
        "increment": lambda key: client.incr(job.name + key),
        "pull": lambda key: client.getdel(job.name + key),
    }
    return _with_lock(calls, lambda key: release([job.name + key], [VALUE]), is_async)


async def _bare_sql(job: Job, is_async: bool) -> Calls:
    """One statement for each, on an indexed table that is as durable as ours."""
    name, is_mysql = f"{job.name}_bare", job.backend == "mysql"
    cursor = _connect(job).cursor()
    cursor.execute(f"CREATE TABLE {name} (k VARCHAR(200) PRIMARY KEY, v TEXT, n BIGINT, t BIGINT)")
    cursor.execute(f"CREATE INDEX {name}_t ON {name} (t)")
    cursor.execute(f"INSERT INTO {name} VALUES ('bare-n', '', 0, 0)")
    clock = count(1)

    def execute(text: str, reads: bool, *values: Any) -> Any:
        cursor.execute(text, values)
        return cursor.fetchall() if reads else cursor.rowcount

    runner: Callable[..., Any] = execute
    if is_async and job.backend == "postgres":
        runner = await _async_postgres(job)
    elif is_async:  # These drivers have no asyncio form.
        runner = partial(asyncio.to_thread, execute)

    def statement(text: str) -> Callable[[str], Any]:
        reads = "SELECT" in text or "RETURNING" in text
        text = text if job.backend == "sqlite" else text.replace("?", "%s")
        if text.startswith("INSERT"):
            return lambda key: runner(text, reads, key, VALUE, next(clock))
        return lambda key: runner(text, reads, key)

    row = f"INTO {name} (k, v, t) VALUES (?, ?, ?)"
    texts = {
        "get": f"SELECT v FROM {name} WHERE k = ? AND t > 0",
        "put": f"INSERT {row} ON CONFLICT (k) DO UPDATE SET v = excluded.v, t = excluded.t",
        "add": f"INSERT {row} ON CONFLICT DO NOTHING",
        "increment": f"UPDATE {name} SET n = n + 1 WHERE k = ? RETURNING n",
        "pull": f"DELETE FROM {name} WHERE k = ? RETURNING v",
    }
    if is_mysql:
        texts |= {
            "put": f"INSERT {row} ON DUPLICATE KEY UPDATE v = VALUES(v), t = VALUES(t)",
            "add": f"INSERT IGNORE {row}",
            "increment": f"UPDATE {name} SET n = LAST_INSERT_ID(n + 1) WHERE k = ?",
            "pull": f"DELETE FROM {name} WHERE k = ?",  # Only MariaDB could return the value.
        }
    calls = {call: statement(text) for call, text in texts.items()}
    return _with_lock(calls, statement(f"DELETE FROM {name} WHERE k = ? AND t > 0"), is_async)


async def _async_postgres(job: Job) -> Callable[..., Awaitable[Any]]:
    cursor = (await psycopg.AsyncConnection.connect(job.url, autocommit=True)).cursor()

    async def execute(text: str, reads: bool, *values: Any) -> Any:
        await cursor.execute(text, values)
        return await cursor.fetchall() if reads else cursor.rowcount

    return execute


def _connect(job: Job) -> Any:
    if job.backend == "postgres":
        return psycopg.connect(job.url, autocommit=True)
    if job.backend == "mysql":
        url = URL(job.url)
        login = {"user": url.user, "password": url.password or "", "database": url.name}
        return pymysql.connect(host=url.host, port=url.port or 3306, autocommit=True, **login)
    file = sqlite3.connect(job.file("bare.db"), isolation_level=None, check_same_thread=False)
    file.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
    return file


class Order(Message):
    number: int


def time_guard(guard: str) -> Figures:
    job, handled = Job.from_environment(), []

    @handler(middleware=GUARDS[guard])
    async def handle(order: Order) -> None:
        handled.append((perf_counter(), process_time()))

    orders, figures = [Order(number=n) for n in range(job.count)], {}
    with _bus(job, handle) as bus:
        if guard in ("plain", "unique"):
            started = perf_counter()
            for order in orders:
                bus.dispatch(order, unique=order.number if guard == "unique" else None)
            figures["dispatch"] = job.count / (perf_counter() - started)
        else:
            bus.dispatch_many(orders)
        summary = bus.consume(limit=job.count, time_limit=100)
    require(summary.handled == len(handled) == job.count, f"Not all were handled: {summary}")
    timed = handled[job.count // 10 : -job.count // 10]
    wall, cpu = (last - first for first, last in zip(timed[0], timed[-1], strict=True))
    return figures | {"consume": (len(timed) - 1) / wall, "cpu_us": cpu / (len(timed) - 1) * 1e6}


def _bus(job: Job, *handlers: Any) -> Bus:
    bus = Bus(
        handlers,
        name=job.name,
        transports={"orders": job.transport()},
        routing={"*": "orders"},
        rate_limits={"ample": {"limit": 10**9, "per": 1}},
    )
    bus.setup()
    return bus
