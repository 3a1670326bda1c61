"""Clean stops, which no message is blamed for, and faults that meet other features."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import aiormq
import pytest

from messenger import Batch, Chain, Context, handler
from messenger.events import MessageHandled, MessageReceived, WorkerStarted, WorkerStopped
from messenger.loops import call_io
from support.hazards import HANDLERS, Exclusive, Late, Row, Shared
from support.jobs import Fatal, Hang, Job, LongBlock
from support.proxy import Proxy
from support.rabbit import channel_to
from support.waiting import wait_until

NO_RETRY = {"max_retries": 0}
QUICK = {"lease": "1s"}


def numbers(project):
    return [run["number"] for run in project.runs()]


def stop_once(condition, worker):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(worker.run)
        try:
            wait_until(condition)
        finally:
            worker.stop()
        return running.result(20)


@pytest.mark.parametrize("concurrency", [1, 10])
def test_a_long_job_outlives_any_number_of_deploys(make_bus, short_lease, concurrency):
    attempts = []

    @handler
    async def work(job: Job, context: Context):
        attempts.append(context.attempt)
        await asyncio.sleep(600 if len(attempts) < 8 else 0)

    bus = make_bus(work, **short_lease, retry=NO_RETRY)
    bus.dispatch(Job())
    for deploys in range(7):
        worker = bus.worker(concurrency=concurrency, grace=0)
        stop_once(lambda before=deploys: len(attempts) > before, worker)
    assert bus.consume(concurrency=concurrency, limit=1, time_limit=30).handled == 1
    assert attempts == [1] * 8


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_what_waits_through_many_restarts_is_no_suspect(make_bus, amqp_url, queue_type, caplog):
    """Each worker fetches from the second queue, and is kept too busy to start any of it."""
    seen = []

    @handler
    async def work(job: Job):
        await asyncio.sleep(600 if job.wait_for_gate else 0)
        seen.append(job.number)

    second = {"dsn": amqp_url, "options": {"queue_type": queue_type}}
    bus = make_bus(work, transports={"first": "in-memory://", "async": second})
    bus.dispatch_many(Job(number=n) for n in range(4))
    for _ in range(4):
        bus.dispatch(Job(wait_for_gate=True), transport="first")
    for _ in range(4):
        worker = bus.worker(concurrency=4, grace=0)
        stop_once(lambda feed=worker.feeds[1]: len(feed.ready) == 4, worker)
    bus.consume("async", limit=4, time_limit=30)
    assert (sorted(seen), "keep coming back" in caplog.text) == ([0, 1, 2, 3], False)


def test_a_job_that_blocks_the_loop_past_the_grace_period_is_not_blamed(project, amqp_url):
    project.configure(amqp_url).dispatch(LongBlock(seconds=600))
    worker = project.start_worker("--grace", 0)
    project.wait_for_runs(1)
    worker.stop()
    with channel_to(amqp_url) as channel:
        method, _, _ = wait_until(
            lambda: (got := channel.basic_get(f"{project.name}.async"))[0] and got
        )
    assert not method.redelivered


@pytest.mark.parametrize("event", [WorkerStarted, MessageReceived, MessageHandled, WorkerStopped])
def test_a_listener_that_hangs_does_not_keep_a_worker_from_stopping(make_bus, event):
    hanging, done = threading.Event(), []

    @handler
    async def hang(_: event):
        if not hanging.is_set():
            hanging.set()
            await asyncio.sleep(600)

    @handler
    def work(job: Job):
        done.append(job)

    bus = make_bus(hang, work)
    bus.dispatch(Job())
    worker = bus.worker(grace=0.1, limit=1)
    stop_once(hanging.is_set, worker)
    bus.consume(stop_when_empty=True)
    assert done
    assert not bus.failed.show()


def test_a_limit_ends_a_worker_whose_last_listener_hangs(make_bus):
    @handler
    async def hang(_: WorkerStopped):
        await asyncio.sleep(600)

    assert make_bus(hang).consume(stop_when_empty=True, grace=0).reason == "nothing left to do"


def test_a_signal_ends_a_worker_whose_store_is_down(project, sqlite_dsn, dsn_of):
    with Proxy(dsn_of("redis")) as proxy:
        bus = project.configure(sqlite_dsn, store=proxy.dsn)
        batch = bus.dispatch(Batch([Job(number=1, wait_for_gate=True)], then=Job(number=2)))
        busy = project.start_worker()
        project.wait_for_runs(1)
        proxy.refuse()
        starting = project.start_worker().wait_for_log("whether to pause")
        project.open_gate()
        busy.wait_for_log("Cannot record").stop()
        starting.stop()
        proxy.restore()
        project.run("consume", "--stop-when-empty")
        assert (bus.find_batch(batch.id).finished, numbers(project).count(2)) == (True, 1)


@pytest.mark.parametrize("kind", ["amqp", "redis"])
def test_a_signal_ends_a_worker_that_is_reconnecting(project, dsn_of, amqp_url, kind):
    with Proxy(dsn := dsn_of(kind)) as proxy:
        direct = project.configure(dsn, QUICK)
        project.configure(proxy.dsn, QUICK)
        direct.dispatch(Job(wait_for_gate=True))
        worker = project.start_worker("--grace", "100ms")
        project.wait_for_runs(1)
        proxy.refuse()
        worker.wait_for_log("Lost").stop()
    project.open_gate()
    assert direct.consume(limit=1, time_limit=30).handled == 1
    assert [run["attempt"] for run in project.runs()] == [1, 1]


def test_a_poison_message_fails_its_chain_and_its_batch(project, amqp_url, sqlite_dsn):
    bus = project.configure(amqp_url, retry=NO_RETRY, store=sqlite_dsn)
    chain = Chain([Job(number=1), Fatal(number=99), Job(number=2)], catch=Job(number=3))
    members = [chain, Job(number=4)]
    batch = bus.dispatch(Batch(members, allow_failures=True, finally_=Job(number=5)))
    project.run("consume", "--processes", 1, "--stop-when-empty")
    assert [parked.type for parked in bus.failed.show()] == ["fatal"]
    assert set(numbers(project)) == {1, 3, 4, 5, 99}
    found = bus.find_batch(batch.id)
    assert (found.finished, found.failed, found.pending) == (True, 1, 0)


def test_a_row_that_kills_a_list_handler_is_parked_alone(project, amqp_url, sqlite_dsn):
    bus = project.configure(amqp_url, retry=NO_RETRY, store=sqlite_dsn, handlers=HANDLERS)
    bus.dispatch_many(Row(number=n, does="kill" if n == 2 else "nothing") for n in range(5))
    project.run("consume", "--processes", 1, "--stop-when-empty")
    assert [parked.body for parked in bus.failed.show()] == [b'{"number":2,"does":"kill"}']
    assert set(numbers(project)) == {0, 1, 3, 4}


def test_a_list_handler_past_its_timeout_fails_its_own_list(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn, retry=NO_RETRY, handlers=HANDLERS)
    bus.dispatch_many(Row(number=n, does="hang" if n == 2 else "nothing") for n in range(10))
    project.run("consume", "--stop-when-empty")
    assert ["still running" in parked.error for parked in bus.failed.show()] == [True] * 5
    assert sorted(numbers(project)) == [5, 6, 7, 8, 9]


@pytest.mark.parametrize("processes", [[], ["--processes", 1]])
def test_only_the_handler_that_overran_is_charged(project, sqlite_dsn, processes):
    bus = project.configure(sqlite_dsn, handlers=HANDLERS)
    bus.dispatch(Shared())
    project.run("consume", "--stop-when-empty", *processes)
    runs = project.runs()
    assert sorted((run["number"], run["attempt"]) for run in runs) == [
        (1, 1),
        (2, 1),
        (2, 2),
        (3, 1),
    ]


def test_a_lock_outlasts_the_handler_that_overran_with_it(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn, store=sqlite_dsn, handlers=HANDLERS)
    workers = [project.start_worker("--concurrency", 1) for _ in range(2)]
    bus.dispatch(Exclusive(number=1))
    project.wait_for_runs(1)
    bus.dispatch(Exclusive(number=2))
    wait_until(lambda: 2 in numbers(project) and bus.failed.show(), describe=workers[0].log)
    assert numbers(project)[-1] == 2


def test_a_worker_carries_on_after_a_handler_that_ended_late(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn, handlers=HANDLERS)
    bus.dispatch_many([Job(number=2, wait_for_gate=True), Late()])
    worker = project.start_worker().wait_for_log("handled   late")
    project.open_gate()
    worker.wait_for_log("Consuming", 2).stop()
    assert (sorted(numbers(project)), bus.stats()["async"].ready) == ([1, 2], 0)


def test_a_worker_that_replaces_itself_waits_for_a_broker_that_is_down(project, dsn_of):
    with Proxy(dsn := dsn_of("redis")) as proxy:
        direct = project.configure(dsn)
        project.configure(proxy.dsn, QUICK, send_timeout="200ms")
        direct.dispatch_many([Job(number=1, wait_for_gate=True), Hang(number=7)])
        worker = project.start_worker().wait_for_log("has to end")
        proxy.refuse()
        project.open_gate()
        worker.wait_for_log("Stopped")
        wait_until(lambda: "keep trying" in worker.log().partition("Stopped")[2], 30, worker.log)
        proxy.restore()
        direct.dispatch(Job(number=2))
        wait_until(lambda: 2 in numbers(project), describe=worker.log)


def test_a_count_that_is_cancelled_costs_rabbitmq_no_delivery(make_bus, amqp_url, monkeypatch):
    """A stop cancels the look for suspects at any point, while handlers still hold messages."""
    bus = make_bus(dsn=amqp_url)
    bus.dispatch(Job())
    [link] = bus.application.links_named(["async"])
    [queue] = link.queues
    closing, close = asyncio.Event(), aiormq.Channel.close

    def announced_close(*args, **options):
        closing.set()
        return close(*args, **options)

    monkeypatch.setattr(aiormq.Channel, "close", announced_close)

    async def cancel_counts():
        receiver = await link.transport.receiver(queue)
        [delivery] = await receiver.receive(1, prefetch=1, wait=10)
        for turns in range(20):
            closing.clear()
            counting = asyncio.create_task(link.transport.count(queue))
            await closing.wait()
            for _ in range(turns):
                await asyncio.sleep(0)
            counting.cancel()
            await asyncio.wait([counting])
        await link.transport.count(queue)
        return delivery

    assert not call_io(asyncio.wait_for(cancel_counts(), 20)).lost
