"""Workers that are killed, and messages that kill them."""

import os
import random
import signal
from collections import Counter

import pytest

from support.jobs import Fatal, Job, LongSleep
from support.waiting import wait_until


def settled(bus, failed):
    stats = bus.stats()["async"]
    return (stats.ready, stats.in_flight or 0, stats.failed) == (0, 0, failed)


def test_a_message_that_kills_its_worker_is_parked_and_the_rest_succeed(project, short_lease):
    bus = project.configure(**short_lease, retry={"max_retries": 0})
    healthy = [LongSleep(number=n, seconds=0.05) for n in range(1, 21)]
    bus.dispatch_many([*healthy[:5], Fatal(number=99), *healthy[5:]])
    worker = project.start_worker("--processes", 1)

    def have_ended():
        return {-run["number"] for run in project.runs() if run["number"] < 0}

    wait_until(lambda: len(have_ended()) == 20 and settled(bus, failed=1), 90, worker.log)
    [parked] = bus.failed.show()
    assert (parked.type, parked.error.split(":")[0]) == ("fatal", "WorkerCrashed")
    assert (project.root / "on_failure99").read_text() == "WorkerCrashed"
    assert 3 <= sum(run["number"] == 99 for run in project.runs()) <= 5
    assert {run["attempt"] for run in project.runs()} == {1}


def test_several_slow_killers_frame_no_healthy_message(project, durable_dsn):
    bus = project.configure(durable_dsn, {"lease": "1s"}, retry={"max_retries": 0})
    killers = [Fatal(number=n, after=0.2) for n in (98, 99)]
    bus.dispatch_many([*killers, *(LongSleep(number=n, seconds=0.3) for n in range(1, 7))])
    workers = project.start_worker("--processes", 2)

    def is_over():
        return {run["number"] for run in project.runs()} >= set(range(-6, 0)) and settled(bus, 2)

    wait_until(is_over, 100, workers.log)
    assert [parked.type for parked in bus.failed.show()] == ["fatal"] * 2
    runs = Counter(run["number"] for run in project.runs())
    assert max(runs[98], runs[99]) <= 5


def test_workers_killed_at_random_leave_nothing_behind(project, short_lease):
    bus = project.configure(**short_lease)
    bus.dispatch_many(LongSleep(number=n, seconds=0.02) for n in range(1, 501))
    chance = random.Random(4)
    for _ in range(3):
        worker, before = project.start_worker("--quiet"), len(project.runs())
        project.wait_for_runs(before + chance.randrange(20, 150))
        worker.process.kill()
    worker = project.start_worker("--quiet")

    def is_over():
        ended = {run["number"] for run in project.runs() if run["number"] < 0}
        return len(ended) == 500 and settled(bus, failed=0)

    wait_until(is_over, 60, worker.log)


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_ordinary_restarts_make_no_suspects(project, amqp_url, queue_type):
    bus = project.configure(amqp_url, {"queue_type": queue_type})
    bus.dispatch_many(Job(number=n) for n in range(1000))
    logs = [project.run("consume", "--limit", 100).stderr for _ in range(3)]
    logs.append(project.run("consume", "--stop-when-empty").stderr)
    assert sorted(run["number"] for run in project.runs()) == list(range(1000))
    assert "keep coming back" not in "".join(logs)


def test_a_classic_queue_keeps_its_order_over_restarts(project, amqp_url):
    bus = project.configure(amqp_url, {"queue_type": "classic"})
    bus.dispatch_many(Job(number=n) for n in range(200))
    for limit in (1, 50, 149):
        assert bus.consume(limit=limit, concurrency=1, time_limit=30).handled == limit
    assert [run["number"] for run in project.runs()] == list(range(200))


def test_a_frozen_worker_that_thaws_does_not_repeat_what_it_finished(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn, {"lease": "1s"})
    bus.dispatch(Job(wait_for_gate=True))
    worker = project.start_worker()
    project.wait_for_runs(1)
    os.kill(worker.process.pid, signal.SIGSTOP)
    wait_until(lambda: bus.stats()["async"].ready == 1)
    os.kill(worker.process.pid, signal.SIGCONT)
    wait_until(lambda: bus.stats()["async"].in_flight == 1)
    project.open_gate()
    wait_until(lambda: settled(bus, failed=0), describe=worker.log)
    assert len(project.runs()) == 1
