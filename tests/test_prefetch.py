"""What a worker holds on default settings: little enough to share, and nothing that is done."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from messenger import handler
from messenger.worker.prefetch import Prefetch
from support.jobs import Job
from support.waiting import wait_until

MIB = 1024 * 1024


def test_slow_jobs_spread_evenly_over_single_slot_workers(make_bus, durable_dsn):
    takers = []

    def worker_named(name):
        @handler
        def work(job: Job):
            takers.append(name)
            time.sleep(0.5)

        return make_bus(work, dsn=durable_dsn).worker(concurrency=1)

    workers = list(map(worker_named, "abcd"))
    with ThreadPoolExecutor(4) as pool, ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.stop)
            pool.submit(worker.run)
        wait_until(lambda: all(worker.has_started for worker in workers))
        make_bus(dsn=durable_dsn).dispatch_many([Job()] * 48)
        wait_until(lambda: len(takers) == 48)
    assert all(10 <= Counter(takers)[name] <= 14 for name in "abcd")


def test_a_slow_handler_holds_back_no_ack(project, short_lease):
    bus = project.configure(**short_lease)
    bus.dispatch_many([Job(number=-1, wait_for_gate=True), *(Job(number=n) for n in range(300))])
    worker = bus.worker(grace=0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(worker.run)
        try:
            project.wait_for_runs(301)
            wait_until(lambda: len(worker.feeds[0].held) == 1)
        finally:
            worker.stop()
    project.open_gate()
    assert bus.consume(stop_when_empty=True).handled == 1


def test_the_window_closes_on_the_first_large_message():
    prefetch = Prefetch(slots=2)
    for _ in range(5):
        prefetch.received(1, 100)
        prefetch.finished(100_000)
    assert prefetch.window == 512
    prefetch.received(1, MIB - 1)
    assert prefetch.window == 32
    prefetch.finished(100_000)
    assert prefetch.window == 32
    prefetch.received(1, 100 * MIB)
    assert prefetch.window == 2
