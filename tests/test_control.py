"""`pause`, `resume`, `stop-workers`, `stats` and what workers report, on real processes."""

import json
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest

from messenger import ConfigurationError, handler
from messenger.operations.statistics import Statistics
from support.jobs import Job
from support.proxy import Proxy
from support.rabbit import channel_to
from support.waiting import wait_until

WITHIN = 2 + 2
"""The promise, and what a loaded machine may add."""


def ready(bus):
    return bus.stats()["async"].ready


def test_a_pause_takes_effect_and_outlives_a_restart(project, amqp_url, sqlite_dsn):
    bus = project.configure(amqp_url, store=sqlite_dsn)
    first = project.start_worker().ready()
    assert "Paused async" in project.run("pause").stdout
    wait_until(lambda: "Paused async" in first.log(), WITHIN)
    bus.dispatch_many(Job(number=n) for n in range(20))
    first.stop()
    project.start_worker().wait_for_log("Paused async")
    assert "Paused" in project.run("stats").stderr
    assert (project.runs(), ready(bus)) == ([], 20)
    assert project.run("resume", "async").stdout == "Resumed async.\n"
    runs = project.wait_for_runs(20)
    assert sorted((run["number"], run["attempt"]) for run in runs) == [(n, 1) for n in range(20)]


# Quorum queues have a test of their own below.
@pytest.mark.parametrize("short_lease", ["classic", "redis", "postgres"], indirect=True)
def test_a_paused_worker_hands_back_what_it_holds_and_nothing_is_blamed(
    project, short_lease, sqlite_dsn
):
    """Quick jobs widen the window. Two workers in turn hold the rest, as two crashes would."""
    bus = project.configure(**short_lease, store=sqlite_dsn)
    gated = [Job(number=n, wait_for_gate=True) for n in range(1, 41)]
    for turn in (1, 2):
        bus.dispatch_many([*[Job()] * 300, *gated] if turn == 1 else [])
        bus.resume()
        worker = project.start_worker("--concurrency", 2, "--grace", 60)
        project.wait_for_runs(300 + 2 * turn)
        bus.pause()
        wait_until(lambda left=40 - 2 * turn: ready(bus) == left, WITHIN)
        worker.wait_for_log("Paused")
        project.open_gate()
        worker.stop()
        (project.root / "gate").unlink()
    project.open_gate()
    bus.resume()
    log = project.run("consume", "--stop-when-empty").stderr
    runs = [(run["number"], run["attempt"]) for run in project.runs() if run["number"]]
    assert sorted(runs) == [(n, 1) for n in range(1, 41)]
    assert "keep coming back" not in log


def pause_in_mid_flow(make_bus, amqp_url, concurrency):
    """Gives the bus, resumed and with no worker, and the numbers that its handler has seen."""
    seen = []

    @handler
    def note(job: Job):
        seen.append(job.number)
        time.sleep(0.003 * concurrency if not is_over else 0)

    bus, is_over = make_bus(note, dsn=amqp_url, store="in-memory://"), False
    bus.dispatch_many(Job(number=n) for n in range(800))
    worker = bus.worker(concurrency=concurrency)
    [feed] = worker.feeds
    with ThreadPoolExecutor(1) as pool:
        pool.submit(worker.run)
        try:
            wait_until(lambda: len(seen) > 50)
            bus.pause()
            wait_until(lambda: feed.is_paused and ready(bus) == 800 - len(seen), WITHIN)
        finally:
            worker.stop()
    is_over = bus.resume()
    return bus, seen


def test_rabbitmq_counts_no_return_against_what_a_pause_handed_back(make_bus, amqp_url, app_name):
    _, seen = pause_in_mid_flow(make_bus, amqp_url, concurrency=4)
    with channel_to(amqp_url) as channel:
        left = list(islice(channel.consume(f"{app_name}.async", auto_ack=True), 800 - len(seen)))
    assert left
    assert not any(method.redelivered for method, _, _ in left)
    assert sorted(seen + [json.loads(body)["number"] for _, _, body in left]) == list(range(800))


def test_a_pause_keeps_the_order_of_one_at_a_time(make_bus, amqp_url):
    bus, seen = pause_in_mid_flow(make_bus, amqp_url, concurrency=1)
    assert bus.consume(concurrency=1, stop_when_empty=True).handled
    assert seen == list(range(800))


def test_a_pause_covers_the_suspects_too(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn)
    bus.dispatch(Job())
    with closing(sqlite3.connect(project.root / "queue.db")) as database, database:
        database.execute("UPDATE messenger_queue SET queue = queue || '.suspects'")
    bus.pause()
    assert bus.consume(stop_when_empty=True).handled == 0
    bus.resume()
    assert bus.consume(stop_when_empty=True).handled == 1


def test_other_transports_carry_on(project, sqlite_dsn):
    bus = project.configure(None, transports={"async": sqlite_dsn, "low": sqlite_dsn})
    bus.pause("async")
    bus.dispatch(Job(number=1))
    bus.dispatch(Job(number=2), transport="low")
    bus.consume("async", "low", stop_when_empty=True)
    assert [run["number"] for run in project.runs()] == [2]
    assert "Did you mean" in project.error("pause", "lwo")
    assert bus.paused() == ["async"]


def test_a_worker_takes_nothing_until_the_store_says_that_it_may(project, sqlite_dsn, dsn_of):
    with Proxy(dsn_of("redis")) as proxy:
        project.configure(sqlite_dsn, store=proxy.dsn).dispatch(Job())
        proxy.refuse()
        worker = project.start_worker("--stop-when-empty").wait_for_log("whether to pause")
        assert (project.runs(), worker.process.poll()) == ([], None)
        proxy.restore()
        assert worker.process.wait(30) == 0
        assert len(project.runs()) == 1


def test_stop_workers_drains_those_that_started_before_it(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn)
    bus.dispatch(Job(number=1, wait_for_gate=True))
    old = project.start_worker()
    project.wait_for_runs(1)
    project.run("stop-workers")
    wait_until(lambda: "Stopping (stop-workers)" in old.log(), WITHIN)
    project.open_gate()
    assert old.process.wait(30) == 0
    assert "1 handled" in old.log()
    bus.dispatch(Job(number=2))
    assert "1 handled" in project.run("consume", "--stop-when-empty").stderr


def test_stop_workers_reaches_one_that_has_yet_to_connect(make_bus):
    @handler
    def ignore(job: Job): ...

    bus = make_bus(ignore)
    bus.dispatch(Job())
    worker = bus.worker()
    time.sleep(0.01)  # The store's clock counts in milliseconds.
    bus.stop_workers()
    summary = worker.run()
    assert (summary.reason, summary.handled) == ("stop-workers", 0)


def test_stop_workers_gives_a_supervisor_fresh_children(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn)
    supervisor = project.start_worker("--processes", 2).wait_for_log("Consuming", 2)
    old = {child.pid for child in supervisor.children()}
    bus.stop_workers()
    supervisor.wait_for_log("Consuming", 4)
    bus.dispatch(Job())
    assert project.wait_for_runs(1)[0]["pid"] not in old
    assert (len(supervisor.children()), supervisor.log().count("Started the")) == (2, 4)


async def test_the_twins_work_from_asyncio(make_bus):
    bus = make_bus()
    assert await bus.apause() == await bus.apaused() == await bus.aresume() == ["async"]
    await bus.astop_workers()
    assert await bus.apaused() == []


@pytest.mark.parametrize("command", ["pause", "resume", "stop_workers"])
def test_without_a_store_the_error_names_the_setting(make_bus, command):
    with pytest.raises(ConfigurationError, match="`store:`"):
        getattr(make_bus(dsn="amqp://127.0.0.1:1"), command)()


def test_workers_report_themselves_and_their_work(project, durable_dsn, sqlite_dsn):
    bus = project.configure(durable_dsn, store=sqlite_dsn)
    statistics = Statistics(bus.application.storage)
    sent_at = time.time()
    bus.dispatch_many([Job(), Job(fail_times=9), Job(wait_for_gate=True)])
    worker = project.start_worker("--concurrency", 3)
    first_run = project.wait_for_runs(6)[0]["time"]
    [status] = wait_until(lambda: [each for each in statistics.workers() if each.busy == 1])
    assert (status.pid, status.transports) == (worker.process.pid, ("async",))
    assert (status.concurrency, status.paused, status.memory > 10**7) == (3, (), True)
    project.open_gate()
    worker.stop()
    assert statistics.workers() == []
    for span in (3600, 86400):
        total, *rest = [period.total for period in statistics.history(span)]
        for each in rest:
            total.add(each)
        assert total.outcomes == {"handled": 2, "retry": 3, "failed": 1}
        assert total.run.count == 6
        assert total.wait.longest == pytest.approx(first_run - sent_at, abs=0.5)


def test_a_delay_is_not_a_wait(project, durable_dsn, sqlite_dsn):
    bus = project.configure(durable_dsn, store=sqlite_dsn)
    bus.dispatch(Job(), delay=1.5)
    bus.consume(limit=1, time_limit=30)
    totals = [period.total for period in Statistics(bus.application.storage).history()]
    assert sum(total.run.count for total in totals) == 1
    assert max(total.wait.longest for total in totals) < 1.4


def test_with_statistics_off_nothing_is_measured(make_bus):
    @handler
    def ignore(job: Job): ...

    bus = make_bus(ignore, statistics=False)
    bus.dispatch(Job())
    worker = bus.worker(limit=1)
    assert (worker.run().handled, worker.observers) == (1, [])
    assert not any(period.transports for period in Statistics(bus.application.storage).history())


def test_stats_max_fails_above_the_limit(project, sqlite_dsn):
    project.configure(sqlite_dsn).dispatch_many([Job()] * 3)
    assert "OLDEST" in project.run("stats", "--max", 3).stdout
    over = project.run("stats", "--max", 2, "--json", check=False)
    assert "async has 3 ready" in over.stderr
    counts = {"ready": 3, "delayed": 0, "in_flight": 0, "failed": 0}
    assert json.loads(over.stdout) == {"async": counts}


def test_stats_shows_the_outbox(project, sqlite_dsn):
    project.configure(sqlite_dsn, outbox="sqlite:///shop.db").setup()
    rows = [line.split() for line in project.run("stats").stdout.splitlines()]
    assert rows[1:] == [[name, "0", "0", "0", "0", "-"] for name in ("async", "outbox")]


def test_stats_watch_follows_the_queue_and_its_workers(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn)
    bus.dispatch_many([Job()] * 7)
    output = project.root / "watch.txt"

    def shows(*cells):
        rows = map(str.split, output.read_text().splitlines())
        return any(row[:2] + row[6:7] == list(cells) for row in rows)

    command = [sys.executable, "-m", "messenger", "stats", "--watch"]
    with output.open("w") as file:
        watch = subprocess.Popen(
            command,
            cwd=project.root,
            env=project.environment,
            stdout=file,
            stderr=subprocess.STDOUT,
        )
    try:
        wait_until(lambda: shows("async", "7", "0"), describe=output.read_text)
        project.start_worker()
        wait_until(lambda: shows("async", "0", "1"), describe=output.read_text)
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 0
    finally:
        if watch.poll() is None:
            watch.kill()
