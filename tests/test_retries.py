"""What follows a failure: retries, parking and replay."""

import asyncio
import json
import sys
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from messenger import (
    Bus,
    Context,
    Discard,
    Envelope,
    Message,
    Release,
    RetryStrategy,
    RoutingError,
    Unrecoverable,
    handler,
)
from messenger.loops import call_io
from messenger.transport import Packet


class Task(Message, name="task", aliases=["chore"]):
    number: int = 0


class Next(Message, name="next"):
    pass


def scripted(name, runs, *errors, **options):
    """A handler that raises these in turn, then succeeds."""
    script = iter(errors)

    def function(task: Task, context: Context):
        runs.append((name, context.attempt))
        if error := next(script, None):
            raise error

    return handler(name=name, **options)(function)


def drain(bus, *transports):
    return bus.consume(*transports, stop_when_empty=True, time_limit=60)


def send_raw(bus, *packets):
    assert call_io(bus.application.links["async"].send(packets)) == [None] * len(packets)


def waits(strategy, failing_for=0):
    found = []
    while len(found) < 8:
        envelope = Envelope(Task(), "id", attempt=len(found) + 1)
        if not (wait := strategy.next_wait(envelope, ValueError(), failing_for + sum(found))):
            break
        found.append(wait.seconds)
    return found


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"jitter": 0}, [1, 2, 4]),
        ({"max_retries": 0}, []),
        (
            {"max_retries": 4, "delay": "2s", "multiplier": 3, "max_delay": 20, "jitter": 0},
            [2, 6, 18, 20],
        ),
        ({"delays": ["10s", "1m"]}, [10, 60]),
        ({"delays": [1, 5], "max_retries": 4}, [1, 5, 5, 5]),
        ({"until": "40s", "jitter": 0}, [1, 2, 4, 8, 16]),
        (
            {
                "service": lambda envelope, error: (
                    timedelta(hours=1) if envelope.attempt < 2 else None
                )
            },
            [3600],
        ),
    ],
)
def test_a_strategy_gives_its_waits(settings, expected):
    assert waits(RetryStrategy(**settings)) == expected


@given(st.integers(1, 5000), st.floats(0, 1), st.floats(1, 10))
def test_jitter_stays_in_its_window_and_under_the_cap(attempt, jitter, multiplier):
    strategy = RetryStrategy(max_retries=5000, multiplier=multiplier, jitter=jitter, max_delay=60)
    wait = strategy.next_wait(Envelope(Task(), "id", attempt=attempt), ValueError(), 0)
    base = multiplier ** min(attempt - 1, 300) if attempt <= 300 else None
    assert 0 <= wait.seconds <= wait.seconds + wait.leeway <= 60 + 1e-9
    if base is not None and base < 1e6:
        assert min(base * (1 - jitter), 60) - 1e-6 <= wait.seconds <= base * (1 + jitter) + 1e-6


def test_only_the_handler_that_failed_is_retried_or_replayed(make_bus, any_dsn):
    runs = []
    bus = make_bus(
        scripted("a", runs),
        scripted("b", runs, ValueError()),
        scripted("c", runs, Unrecoverable("no such user")),
        dsn=any_dsn,
    )
    bus.dispatch(Task())
    drain(bus)
    assert runs == [("a", 1), ("b", 1), ("c", 1), ("b", 2)]
    [parked] = bus.failed.show()
    assert (parked.handlers, parked.error) == (("c",), "Unrecoverable: no such user")
    bus.failed.retry(parked.id)
    drain(bus)
    assert runs[4:] == [("c", 1)]


def test_release_spends_no_attempt_and_discard_fails_nothing(make_bus, any_dsn):
    runs = []
    errors = [Release(), Release(delay=0.02), Release(), Discard()]
    bus = make_bus(scripted("a", runs, *errors), dsn=any_dsn, retry={"max_retries": 0})
    bus.dispatch(Task())
    summary = drain(bus)
    assert runs == [("a", 1)] * 4
    assert (summary.released, summary.discarded, bus.failed.show()) == (3, 1, [])


def test_a_handlers_own_strategy_wins_and_on_failure_runs_once(make_bus):
    runs, failures = [], []

    def give_up(task: Task, error: Exception, context: Context):
        failures.append((task.number, str(error), context.attempt))
        context.dispatch(Next())

    @handler
    def after(message: Next):
        failures.append("follow-on")

    errors = [ValueError(n) for n in range(9)]
    bus = make_bus(scripted("a", runs, *errors, retry={"delays": [0]}, on_failure=give_up), after)
    bus.dispatch(Task(number=5))
    drain(bus)
    assert (len(runs), failures) == (2, [(5, "1", 2), "follow-on"])


def test_a_broken_strategy_or_on_failure_still_parks_the_message(make_bus):
    def broken(*arguments):
        raise RuntimeError

    bus = make_bus(scripted("a", [], ValueError("the cause"), retry=broken, on_failure=broken))
    bus.dispatch(Task())
    drain(bus)
    assert [parked.error for parked in bus.failed.show()] == ["ValueError: the cause"]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class ApiError(Exception):
    def __getattr__(self, name):
        if name == "__notes__":
            raise KeyError(name)
        raise AttributeError(name)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        SystemExit(3),
        KeyboardInterrupt(),
        asyncio.CancelledError(),
        GeneratorExit(),
        StopIteration(),
        Unprintable(),
        ApiError(),
        ValueError("\ud800\x00" + "é" * 100_000),
        ExceptionGroup("many", [ValueError(), KeyError()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_whatever_a_handler_raises_costs_one_attempt_and_no_slot(make_bus, error, is_async):
    runs = []

    def blocking(task: Task):
        runs.append(task.number)
        if task.number == 0:
            raise error

    async def awaiting(task: Task):
        await asyncio.sleep(0)
        blocking(task)

    bus = make_bus(handler(awaiting if is_async else blocking), retry={"delays": [0.05]})
    bus.dispatch_many([Task(number=0), Task(number=1)])
    summary = bus.consume(concurrency=1, limit=3, time_limit=10)
    assert (sorted(runs), summary.handled) == ([0, 0, 1], 1)
    assert [parked.attempts for parked in bus.failed.show()] == [2]


def test_a_handler_cannot_stop_the_worker_through_a_task(make_bus):
    async def leave():
        sys.exit(1)

    @handler(retry=0)
    async def sabotage(task: Task):
        if task.number == 0:
            await asyncio.create_task(leave())
        elif task.number == 1:
            asyncio.current_task().cancel()
            await asyncio.sleep(1)
        elif task.number == 2:
            asyncio.current_task().cancel()
            raise ValueError

    bus = make_bus(sabotage)
    bus.dispatch_many(Task(number=n) for n in range(4))
    summary = bus.consume(concurrency=1, stop_when_empty=True, time_limit=10)
    assert (summary.reason, summary.handled, len(bus.failed.show())) == ("nothing left to do", 1, 3)


def test_a_follow_on_is_sent_once_by_a_handler_that_fails_twice(make_bus, any_dsn):
    followed = []

    @handler
    def parent(task: Task, context: Context):
        context.dispatch(Next())
        if context.attempt <= 2:
            raise ValueError

    @handler
    def child(message: Next):
        followed.append(message)

    bus = make_bus(parent, child, dsn=any_dsn)
    bus.dispatch(Task())
    drain(bus)
    assert followed == [Next()]


def test_a_follow_on_that_cannot_be_sent_fails_its_parent(make_bus):
    @handler(retry=0)
    def parent(task: Task, context: Context):
        context.dispatch(Next(), queue="nowhere")

    bus = make_bus(parent)
    bus.dispatch(Task())
    drain(bus)
    assert ["no queue 'nowhere'" in parked.error for parked in bus.failed.show()] == [True]


def test_an_inline_follow_on_has_its_last_attempt_with_its_parent(make_bus):
    gave_up = []

    def give_up(message: Next, bus: Bus):
        gave_up.append(type(bus))

    @handler
    def parent(task: Task, context: Context):
        context.dispatch(Next())

    @handler(on_failure=give_up)
    def child(message: Next):
        raise ValueError

    bus = make_bus(parent, child, routing={Task: "async"})
    bus.dispatch(Task())
    assert (drain(bus).retried, gave_up) == (3, [Bus])


def test_a_bus_middleware_that_fails_afterwards_undoes_the_success(make_bus):
    runs = []

    async def commit(envelope, call_next):
        handled = await call_next(envelope)
        if envelope.received and isinstance(envelope.message, Task) and envelope.attempt == 1:
            raise OSError("the commit failed")
        return handled

    @handler
    def work(message: Task | Next, context: Context):
        runs.append(type(message))
        if isinstance(message, Task):
            context.dispatch(Next())

    bus = make_bus(work, middleware=[commit])
    bus.dispatch(Task())
    drain(bus)
    assert runs == [Task, Task, Next]


def test_a_bus_middleware_may_change_an_errors_meaning(make_bus):
    async def never_retry_lookups(envelope, call_next):
        try:
            return await call_next(envelope)
        except LookupError as error:
            raise Unrecoverable("gone") from error

    runs = []
    bus = make_bus(scripted("a", runs, KeyError()), middleware=[never_retry_lookups])
    bus.dispatch(Task())
    assert (drain(bus).failed, runs) == (1, [("a", 1)])


def test_bad_payloads_are_parked_with_their_bytes_and_the_worker_goes_on(make_bus, any_dsn):
    class Strict(Message, name="strict"):
        number: int

    runs = []

    @handler
    def work(message: Strict):
        runs.append(message.number)

    strict = {"type": "strict"}
    bad = {
        "empty": (b"", strict, "Invalid JSON"),
        "broken": (b'{"number": ', strict, "Invalid JSON"),
        "binary": (b"\xff\xfe\x00", strict, "Invalid JSON"),
        "nested": (b"[" * 100_000, strict, "Invalid JSON"),
        "missing": (b"{}", strict, "number: Field required"),
        "header": (b'{"number": 1}', {**strict, "x-messenger": "{oops"}, "header is malformed"),
        "number": (b'{"number": 1}', {**strict, "x-messenger": 7}, "header is malformed"),
        "future": (b'{"number": 1}', {**strict, "x-messenger": '{"v": 2}'}, "newer version"),
        "untyped": (b'{"number": 1}', {}, "no `type` header"),
        "import": (b"{}", {"type": "antigravity.Fly"}, "knows no message"),
        "huge": (b"{}", {**strict, "padding": "x" * 130_000}, "Field required"),
    }
    bus = make_bus(work, dsn=any_dsn)
    send_raw(bus, *(Packet(id, body, headers) for id, (body, headers, _) in bad.items()))
    bus.dispatch(Strict(number=7))
    drain(bus)
    parked = {message.id: message for message in bus.failed.show()}
    assert (runs, parked.keys()) == ([7], bad.keys())
    for id, (body, _, reason) in bad.items():
        assert (parked[id].body, parked[id].attempts) == (body, 1)
        assert reason in parked[id].error
    assert "antigravity" not in sys.modules


def test_an_unknown_type_is_kept_and_runs_after_an_upgrade(make_bus, durable_dsn):
    class Novelty(Message, name="novelty"):
        pass

    class NewerTask(Message, name="chore"):
        number: int
        added_later: str

    runs = []

    @handler
    def old(task: Task):
        runs.append(task)

    @handler
    def new(message: Novelty):
        runs.append(message)

    make_bus(dsn=durable_dsn).dispatch_many([Novelty(), NewerTask(number=1, added_later="x")])
    assert drain(make_bus(old, dsn=durable_dsn)).failed == 1
    upgraded = make_bus(old, new, dsn=durable_dsn)
    upgraded.failed.retry(all=True)
    drain(upgraded)
    assert runs == [Task(number=1), Novelty()]


def test_our_headers_stay_within_their_limit_and_foreign_ones_survive(make_bus):
    bus = make_bus(scripted("a", [], *[ValueError("é☃" * 50_000)] * 4))
    state = {"v": 1, "stamps": [["elsewhere.Stamp", {"text": "x" * 6000}]]}
    headers = {"type": "task", "traceparent": "00-abc", "x-messenger": json.dumps(state)}
    send_raw(bus, Packet("id", b"{}", headers))
    drain(bus)
    link = bus.application.links["async"]
    [parked] = call_io(call_io(link.transport.browse(f"{link.queues[0]}.dlq")).read(5))
    assert parked.headers.pop("traceparent") == "00-abc"
    assert json.loads(parked.headers["x-messenger"])["stamps"] == state["stamps"]
    assert sum(len(f"{key}{value}".encode()) for key, value in parked.headers.items()) <= 8192
    assert bus.failed.show()[0].error.startswith("ValueError: é☃")


def test_parked_messages_are_picked_by_type_time_and_transport(make_bus):
    @handler(retry=0)
    def fail(message: Task | Next):
        raise ValueError

    bus = make_bus(
        fail, transports=dict.fromkeys("ab", "in-memory://"), routing={Task: "a", Next: "b"}
    )
    bus.dispatch(Task(), id="old")
    drain(bus)
    between = datetime.now(UTC)
    bus.dispatch(Task(), id="task")
    bus.dispatch(Next(), id="next")
    bus.consume(concurrency=1, stop_when_empty=True)

    def ids(**selection):
        return [message.id for message in bus.failed.show(**selection)]

    assert ids() == ["old", "task", "next"]
    assert ids(type="task", since=between) == ["task"]
    assert ids(transport="b") == ["next"]
    assert ids(limit=1) == ["old"]
    with pytest.raises(TypeError, match="no filter 'id'"):
        bus.failed.remove(id="old")
    assert bus.failed.remove(*[]) == []
    assert bus.failed.remove(type="task") == ["old", "task"]
    assert ids() == ["next"]


async def test_parked_messages_are_managed_from_asyncio_too(make_bus):
    bus = make_bus(scripted("a", [], Unrecoverable(), Unrecoverable()))
    ids = [(await bus.adispatch(Task())).id for _ in range(2)]
    await bus.aconsume(limit=2, concurrency=1)
    assert [parked.id for parked in await bus.failed.ashow()] == ids
    assert (await bus.failed.aretry(ids[0])).replayed == ids[:1]
    assert await bus.failed.aremove(all=True) == ids[1:]


class TestFailureTransport:
    @pytest.fixture
    def bus_and_runs(self, make_bus, durable_dsn, sqlite_dsn):
        runs = []
        retry = {"delays": [0]}
        bus = make_bus(
            scripted("a", runs, *[ValueError("still broken")] * 4, from_transport="async"),
            transports={
                "async": {"dsn": sqlite_dsn, "retry_strategy": retry},
                "failed": {"dsn": durable_dsn, "retry_strategy": retry},
            },
            failure_transport="failed",
        )
        bus.dispatch(Task(), id="one")
        drain(bus)
        return bus, runs

    def test_holds_the_message_for_a_replay_to_its_own_transport(self, bus_and_runs):
        bus, runs = bus_and_runs
        [parked] = bus.failed.show(transport="failed")
        assert (parked.transport, parked.attempts, len(runs)) == ("async", 2, 2)
        assert "raise error" in parked.traceback
        assert [stats.failed for stats in bus.stats().values()] == [0, 1]
        assert bus.purge() == {"async": 0}
        with pytest.raises(RoutingError, match="failed remove"):
            bus.purge("failed")
        assert bus.failed.retry(all=True).replayed == ["one"]
        assert (bus.stats()["async"].ready, bus.failed.show()) == (1, [])

    def test_consumed_directly_it_neither_loops_nor_drops(self, bus_and_runs):
        bus, runs = bus_and_runs
        drain(bus, "failed")
        assert [attempt for _, attempt in runs] == [1, 2, 1, 2]
        assert [(parked.id, parked.transport) for parked in bus.failed.show()] == [("one", "async")]

    def test_a_message_whose_transport_is_gone_stays_parked(
        self, bus_and_runs, make_bus, durable_dsn
    ):
        bus = make_bus(transports={"failed": durable_dsn}, routing={}, failure_transport="failed")
        report = bus.failed.retry(all=True)
        assert (report.replayed, list(report.kept), len(bus.failed.show())) == ([], ["one"], 1)


def test_an_empty_list_of_ids_replays_nothing(make_bus):
    class Doomed(Message): ...

    @handler(retry=0)
    def fail(message: Doomed):
        raise ValueError

    bus = make_bus(fail)
    bus.dispatch(Doomed())
    bus.consume(stop_when_empty=True)
    assert (bus.failed.retry(*[]).replayed, len(bus.failed.show())) == ([], 1)
