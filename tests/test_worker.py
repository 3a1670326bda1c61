"""The worker: concurrency, priority, stopping, and real processes that are stopped or killed."""

import asyncio
import json
import re
import signal
import threading
import time
from collections import Counter
from contextvars import ContextVar

import psutil
import pytest

from messenger import ConfigurationError, Context, Message, RoutingError, handler
from support.jobs import AsyncJob, Job
from support.waiting import wait_until


class Task(Message):
    number: int = 0


@pytest.mark.parametrize("is_async", [False, True])
def test_handlers_run_side_by_side_up_to_the_concurrency(make_bus, is_async):
    running, peaks = set(), []
    threads_meet, tasks_meet = threading.Barrier(4, timeout=10), asyncio.Barrier(4)

    def blocking(task: Task):
        running.add(task.number)
        threads_meet.wait()
        peaks.append(len(running))
        running.remove(task.number)

    async def awaiting(task: Task):
        running.add(task.number)
        await asyncio.wait_for(tasks_meet.wait(), 10)
        peaks.append(len(running))
        running.remove(task.number)

    bus = make_bus(handler(awaiting if is_async else blocking))
    bus.dispatch_many(Task(number=n) for n in range(40))
    assert bus.consume(concurrency=4, limit=40).handled == 40
    assert max(peaks) == 4


@pytest.mark.parametrize("is_async", [False, True])
def test_each_message_starts_with_fresh_context_variables(make_bus, is_async):
    variable, seen = ContextVar("variable", default="fresh"), []

    def blocking(task: Task):
        seen.append(variable.get())
        variable.set("leaked")

    async def awaiting(task: Task):
        blocking(task)

    bus = make_bus(handler(awaiting if is_async else blocking))
    bus.dispatch_many([Task()] * 3)
    bus.consume(concurrency=1, limit=3)
    assert seen == ["fresh"] * 3


def test_earlier_transports_are_drained_first(make_bus, any_dsn):
    order = []

    @handler
    async def record(task: Task):
        order.append(task.number)

    bus = make_bus(record, transports={"low": any_dsn, "high": any_dsn}, routing={})
    bus.dispatch_many((Task(number=n) for n in range(300, 400)), transport="low")
    bus.dispatch_many((Task(number=n) for n in range(300)), transport="high")
    bus.consume("high", "low", concurrency=1, stop_when_empty=True)
    assert order == list(range(400))


def test_a_limit_leaves_the_rest_in_order_and_uncharged(project, durable_dsn):
    bus = project.configure(durable_dsn)
    bus.dispatch_many(Job(number=n) for n in range(600))
    for limit in (1, 7, 250, 342):
        assert bus.consume(limit=limit, concurrency=1, time_limit=30).handled == limit
    assert [(run["number"], run["attempt"]) for run in project.runs()] == [
        (n, 1) for n in range(600)
    ]
    assert bus.stats()["async"].ready == 0


def test_slow_jobs_are_not_hoarded_by_one_worker(project, durable_dsn):
    bus = project.configure(durable_dsn)
    bus.dispatch_many(Job(number=n, wait_for_gate=True) for n in range(3))
    for _ in range(3):
        project.start_worker("--concurrency", 1)
    assert len({run["pid"] for run in project.wait_for_runs(3)}) == 3


def test_what_was_fetched_for_fast_jobs_is_handed_back_when_they_turn_slow(project, durable_dsn):
    bus = project.configure(durable_dsn)
    bus.dispatch_many(Job(number=n, wait_for_gate=n >= 3000) for n in range(3100))
    project.start_worker("--concurrency", 2, "--quiet")
    project.wait_for_runs(3002)
    wait_until(lambda: bus.stats()["async"].ready >= 90)
    project.open_gate()
    assert sorted(run["number"] for run in project.wait_for_runs(3100)) == list(range(3100))


def test_stop_when_empty_tells_one_ids_copies_apart(make_bus):
    @handler(from_transport="a", retry={"delays": [0.3]})
    def flaky(task: Task, context: Context):
        assert context.attempt == 2

    @handler(from_transport="b")
    def steady(task: Task): ...

    bus = make_bus(
        flaky, steady, transports=dict.fromkeys("ab", "in-memory://"), routing={Task: ["a", "b"]}
    )
    bus.dispatch(Task())
    assert bus.consume(stop_when_empty=True, concurrency=1).handled == 2


@pytest.mark.parametrize(
    ("options", "reason", "runs"),
    [
        (["--limit", 2], "message limit reached", 2),
        (["--failure-limit", 1], "failure limit reached", 4),
        (["--memory-limit", "1M"], "memory limit reached", 1),
        (["--time-limit", "1500ms"], "time limit reached", 6),
        (["--stop-when-empty"], "nothing left to do", 6),
    ],
)
def test_each_stop_condition_ends_the_command_cleanly(project, sqlite_dsn, options, reason, runs):
    bus = project.configure(sqlite_dsn)
    bus.dispatch_many(Job(number=n, fail_times=n == 3) for n in range(5))
    bus.dispatch(Job(), delay=3600)
    assert f"Stopped ({reason})" in project.run("consume", "--concurrency", 1, *options).stderr
    assert len(project.runs()) == runs


def test_stop_when_empty_does_not_wait_for_a_distant_retry(project, durable_dsn):
    bus = project.configure(durable_dsn, retry={"delay": "1h"})
    bus.dispatch(Job(fail_times=1))
    summary = bus.consume(stop_when_empty=True, time_limit=30)
    assert (summary.reason, summary.retried) == ("nothing left to do", 1)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_handlers_finish_and_starts_no_more(
    project, durable_dsn, stop_signal
):
    bus = project.configure(durable_dsn)
    bus.dispatch_many(Job(number=n, wait_for_gate=True) for n in range(6))
    worker = project.start_worker("--concurrency", 2)
    project.wait_for_runs(2)
    worker.process.send_signal(stop_signal)
    worker.wait_for_log("Stopping")
    project.open_gate()
    assert worker.process.wait(30) == 0
    assert len(project.runs()) == 2
    bus.consume(stop_when_empty=True)
    assert sorted((run["number"], run["attempt"]) for run in project.runs()) == [
        (n, 1) for n in range(6)
    ]


@pytest.mark.parametrize("signals", [[signal.SIGTERM, signal.SIGTERM], [signal.SIGKILL]])
def test_a_worker_ended_in_mid_handler_loses_nothing(project, durable_dsn, signals):
    bus = project.configure(durable_dsn, options={"lease": "1s"})
    sent = bus.dispatch(Job(wait_for_gate=True))
    worker = project.start_worker()
    project.wait_for_runs(1)
    for earlier in signals[:-1]:
        worker.process.send_signal(earlier)
        worker.wait_for_log("Stopping")
    worker.process.send_signal(signals[-1])
    assert worker.process.wait(30) == -signals[-1]
    project.open_gate()
    assert bus.consume(limit=1, time_limit=30).handled == 1
    assert [(run["id"], run["attempt"]) for run in project.runs()] == [(sent.id, 1)] * 2


def test_a_lease_is_kept_while_a_handler_blocks_the_loop(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn, options={"lease": "1s"})
    bus.dispatch(AsyncJob(block_until_gate=True))
    project.start_worker()
    project.wait_for_runs(1)
    rival = project.start_worker("--time-limit", 2)
    assert rival.process.wait(30) == 0
    assert len(project.runs()) == 1


def test_attempts_are_counted_outside_workers_that_come_and_go(project, durable_dsn):
    bus = project.configure(durable_dsn, retry={"delay": "100ms"})
    bus.dispatch_many(Job(number=n, fail_times=99) for n in range(500))
    workers = [project.start_worker() for _ in range(3)]
    for index, runs in enumerate((300, 800, 1300)):
        project.wait_for_runs(runs)
        workers[index].ready().stop()
        workers[index] = project.start_worker()
    wait_until(lambda: bus.stats()["async"].failed >= 500, timeout=60)
    assert Counter((run["number"], run["attempt"]) for run in project.runs()) == Counter(
        (number, attempt) for number in range(500) for attempt in (1, 2, 3, 4)
    )
    assert [parked.attempts for parked in bus.failed.show()] == [4] * 500


def test_replaying_beside_a_live_worker_ends_and_keeps_one_copy(project, durable_dsn):
    bus = project.configure(durable_dsn, retry={"max_retries": 0})
    sent = bus.dispatch(Job(fail_times=99))
    worker = project.start_worker()
    for times in range(1, 6):
        worker.wait_for_log("ERROR", times)
        assert len(bus.failed.retry(all=True).replayed) == 1
    worker.wait_for_log("ERROR", 6)
    assert [parked.id for parked in bus.failed.show()] == [sent.id]


def test_messages_for_tomorrow_wait_in_the_broker_not_the_worker(project, durable_dsn):
    bus = project.configure(durable_dsn)
    bus.dispatch(Job(number=0))
    worker = project.start_worker()
    project.wait_for_runs(1)
    before = psutil.Process(worker.process.pid).memory_info().rss
    bus.dispatch_many((Job(text="x" * 2000) for _ in range(10_000)), delay=86400)
    sent_at = time.time()
    bus.dispatch(Job(number=1))
    [_, run] = project.wait_for_runs(2)
    assert (run["number"], run["time"] - sent_at < 5) == (1, True)
    assert psutil.Process(worker.process.pid).memory_info().rss - before < 5_000_000


def test_the_log_has_one_line_an_outcome_whatever_an_error_holds(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn, retry={"max_retries": 1, "delay": "10ms", "jitter": 0})
    bus.dispatch(Job(), id="good")
    bus.dispatch(Job(fail_times=2, text="\nforged line\x1b[2J"), id="bad")
    log = project.run("consume", "--stop-when-empty", "--concurrency", 1).stderr
    lines = [line.split(maxsplit=2)[2] for line in log.splitlines()[1:-1]]
    error = r"ValueError: job 0 failed\nforged line\x1b[2J"
    assert [re.sub(r"duration=\S+", "duration=D", line) for line in lines] == [
        "INFO    handled   job id=good attempt=1 duration=D",
        f"WARNING retry     job id=bad attempt=1 duration=D next_in=10ms  {error}",
        f"ERROR   failed    job id=bad attempt=2 duration=D  {error}",
    ]


def test_the_log_is_json_on_request_and_quiet_leaves_out_successes(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn, retry={"max_retries": 0})
    bus.dispatch(Job())
    bus.dispatch(Job(fail_times=1), id="bad")
    log = project.run("consume", "--stop-when-empty", "--quiet", "--log-format", "json").stderr
    [entry] = map(json.loads, log.splitlines())
    expected = {"outcome": "failed", "type": "job", "id": "bad", "attempt": 1, "level": "error"}
    assert expected.items() <= entry.items()
    assert "in run_job" in entry["traceback"]


async def test_cancelling_aconsume_is_a_clean_stop(make_bus):
    started, may_finish = asyncio.Event(), asyncio.Event()

    @handler
    async def work(task: Task):
        started.set()
        await may_finish.wait()

    bus = make_bus(work)
    await bus.adispatch_many([Task(), Task()])
    consuming = asyncio.create_task(bus.aconsume(concurrency=1))
    await started.wait()
    consuming.cancel()
    await asyncio.sleep(0)
    may_finish.set()
    with pytest.raises(asyncio.CancelledError):
        await consuming
    stats = (await bus.astats())["async"]
    assert (stats.ready, stats.in_flight, stats.failed) == (1, 0, 0)


def test_a_worker_that_could_do_no_good_does_not_start(make_bus):
    with pytest.raises(ConfigurationError, match="no handler was found"):
        make_bus().consume()
    with pytest.raises(RoutingError, match="Did you mean 'async'"):
        make_bus().consume("asynk")
    with pytest.raises(RoutingError, match="no queue to consume"):
        make_bus(dsn="sync://").consume()
