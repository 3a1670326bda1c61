"""Handlers that take long, or too long, and stopping a worker while they run."""

import asyncio
import signal
import socket
import threading
import time

import pytest

from messenger import HandlerTimeout, Message, handler
from support.jobs import Hang, Job, LongAwait, LongBlock, LongSleep, LongSpin, Stubborn, Trick
from support.waiting import wait_until


class Task(Message): ...


def numbers(project):
    return [run["number"] for run in project.runs()]


def test_long_handlers_keep_their_messages_even_while_the_worker_stops(project, short_lease):
    seconds = 7 if "amqp" in short_lease["dsn"] else 3  # Three times what the broker would wait.
    bus = project.configure(**short_lease)
    kinds = (LongSleep, LongSpin, LongBlock)
    bus.dispatch_many(kind(number=n, seconds=seconds) for n, kind in enumerate(kinds[:2], start=1))
    worker = project.start_worker()
    project.wait_for_runs(2)
    bus.dispatch(LongBlock(number=3, seconds=seconds))
    project.wait_for_runs(3)
    worker.process.send_signal(signal.SIGTERM)
    rival = project.start_worker()
    assert worker.process.wait(40) == 0, worker.log()
    rival.ready().stop()
    assert sorted(numbers(project)) == [-3, -2, -1, 1, 2, 3]
    assert bus.consume(stop_when_empty=True).handled == 0


@pytest.mark.parametrize("kind", [LongSleep, LongAwait, LongBlock])
def test_what_outlasts_the_grace_period_goes_back_uncharged(project, sqlite_dsn, kind):
    bus = project.configure(sqlite_dsn, {"lease": "1s"}, retry={"max_retries": 0})
    bus.dispatch(kind(seconds=600))
    worker = project.start_worker("--grace", "200ms")
    project.wait_for_runs(1)
    worker.stop()
    project.start_worker()
    assert [run["attempt"] for run in project.wait_for_runs(2)] == [1, 1]


def test_a_limit_waits_for_a_handler_past_the_grace_period(project, sqlite_dsn):
    project.configure(sqlite_dsn).dispatch(LongSleep(seconds=1.5))
    project.run("consume", "--limit", 1, "--grace", 0)
    assert numbers(project) == [1, -1]


def test_a_stop_while_starting_is_prompt_and_clean(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project.configure(f"amqp://127.0.0.1:{silent.getsockname()[1]}?connect_timeout=60")
        worker = project.start_worker()
        with silent.accept()[0]:
            worker.stop()


def test_a_stop_while_the_handlers_are_being_imported_is_clean(project, sqlite_dsn):
    project.configure(sqlite_dsn)
    (project.root / "slow.py").write_text(
        "import time\nprint('importing', flush=True)\ntime.sleep(60)"
    )
    project.file.write_text(project.file.read_text().replace("support.jobs", "slow"))
    project.start_worker().wait_for_log("importing").stop()


@pytest.mark.parametrize("kind", ["thread", "multiprocessing"])
def test_a_handler_that_starts_threads_or_processes_is_acknowledged(project, durable_dsn, kind):
    bus = project.configure(durable_dsn)
    bus.dispatch(Trick(kind=kind))
    project.run("consume", "--limit", 1)
    assert bus.consume(stop_when_empty=True).handled == 0
    assert (len(project.runs()), bus.stats()["async"].in_flight or 0) == (1, 0)


def test_a_child_that_a_handler_terminates_just_after_forking_it_dies(project, sqlite_dsn):
    project.configure(sqlite_dsn).dispatch(Trick(kind="terminate"))
    project.run("consume", "--limit", 1)
    assert len(project.runs()) == 1


@pytest.mark.parametrize("processes", [[], ["--processes", 2]])
def test_a_blocking_handler_past_its_timeout_is_stopped_before_its_retry(
    project, durable_dsn, processes
):
    bus = project.configure(durable_dsn, retry={"max_retries": 1, "delay": "1ms"})
    bus.dispatch_many([Hang(number=7), LongSleep(seconds=1.5)])
    worker = project.start_worker(*processes)
    wait_until(lambda: any(run["attempt"] == 2 for run in project.runs()), describe=worker.log)
    bus.dispatch(Job(number=9))
    wait_until(lambda: 9 in numbers(project), describe=worker.log)
    attempts = [run["attempt"] for run in project.runs() if run["number"] == 7]
    assert attempts == [*[1] * (len(attempts) - 1), 2]
    assert (numbers(project).count(1), numbers(project).count(-1)) == (1, 1)
    worker.stop()


@pytest.mark.parametrize("kind", [Hang, Stubborn])
def test_a_replaced_process_keeps_its_limits_and_parks_in_the_end(project, sqlite_dsn, kind):
    bus = project.configure(sqlite_dsn, retry={"max_retries": int(kind is Hang), "delay": "1ms"})
    bus.dispatch(kind(times=9))
    project.run("consume", "--stop-when-empty")
    [parked] = bus.failed.show()
    assert (parked.attempts, "still running after" in parked.error) == (1 + (kind is Hang), True)


def test_a_handler_that_blocks_the_loop_past_its_timeout_is_stopped(project, sqlite_dsn):
    transport = {"dsn": sqlite_dsn, "options": {"lease": "1s"}, "timeout": "100ms"}
    project.configure(sqlite_dsn, transports={"async": transport}).dispatch(LongBlock(seconds=600))
    worker = project.start_worker().wait_for_log("blocking the event loop")
    worker.wait_for_log("Consuming", 2)
    assert -1 not in numbers(project)


def test_a_transports_timeout_cancels_handlers_that_have_none(make_bus):
    cleaned_up = []

    @handler
    async def endless(task: Task):
        try:
            await asyncio.sleep(60)
        finally:
            cleaned_up.append(True)

    @handler(timeout=30)
    async def patient(task: Task):
        await asyncio.sleep(0.2)

    transport = {"dsn": "in-memory://", "timeout": 0.05, "retry_strategy": {"max_retries": 0}}
    bus = make_bus(endless, patient, transports={"async": transport})
    bus.dispatch(Task())
    bus.consume(limit=1)
    [parked] = bus.failed.show()
    assert parked.error.endswith("endless was still running after 50ms")
    assert (len(parked.handlers), cleaned_up) == (1, [True])


def test_a_worker_inside_another_program_raises_when_it_cannot_stop_a_handler(make_bus):
    may_end = threading.Event()

    @handler(timeout=0.05, retry=0, on_failure=lambda task: failures.append(task))
    def stuck(task: Task):
        may_end.wait()

    bus, failures = make_bus(stuck), []
    bus.dispatch(Task())
    with pytest.raises(HandlerTimeout):
        bus.consume(concurrency=1)
    may_end.set()
    assert (len(bus.failed.show()), failures) == (1, [Task()])


@pytest.fixture
def impatient_rabbit(private_rabbit):
    def set_timeout(timeout, tick):
        settings = f"{{consumer_timeout, {timeout}}}, {{channel_tick_interval, {tick}}}"
        private_rabbit.ctl("eval", f"application:set_env([{{rabbit, [{settings}]}}]).")

    set_timeout(1000, 200)
    yield private_rabbit
    set_timeout(1_800_000, 60_000)


@pytest.mark.xdist_group("private_rabbit")
def test_rabbitmqs_consumer_timeout_repeats_no_job_and_hurts_no_delay(project, impatient_rabbit):
    bus = project.configure(impatient_rabbit.url)
    bus.setup()
    worker = project.start_worker().ready()
    bus.dispatch(LongSleep(seconds=5))
    due = time.time() + 3
    bus.dispatch(Job(number=3), delay=3)
    worker.wait_for_log("`consumer_timeout`. Raise that in rabbitmq.conf")
    bus.dispatch(Job(number=2))
    worker.wait_for_log("handled   long_sleep")
    wait_until(lambda: {2, 3} <= set(numbers(project)), describe=worker.log)
    worker.stop()
    assert sorted(numbers(project)) == [-1, 1, 2, 3]
    assert next(run["time"] for run in project.runs() if run["number"] == 3) >= due
    assert bus.consume(stop_when_empty=True).handled == 0


@pytest.mark.xdist_group("private_rabbit")
def test_two_workers_do_not_pass_a_job_past_the_consumer_timeout_for_ever(
    project, impatient_rabbit
):
    bus = project.configure(impatient_rabbit.url)
    workers = [project.start_worker().ready() for _ in range(2)]
    bus.dispatch(LongSleep(seconds=4))

    def logs():
        return "".join(worker.log() for worker in workers)

    wait_until(lambda: "handled   long_sleep" in logs() or bus.failed.show(), 60, logs)
    bus.dispatch(Job(number=2))
    wait_until(lambda: 2 in numbers(project), describe=logs)
    for worker in workers:
        worker.stop()
    assert -1 in numbers(project)
    assert numbers(project).count(1) <= 5
    assert bus.consume(stop_when_empty=True).handled == 0
