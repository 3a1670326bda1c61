"""A server that dies and a network that fails, against workers on their default timeouts."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import count

import pytest

from messenger import (
    Bus,
    ConfigurationError,
    OutcomeUnknown,
    StoreError,
    TransportError,
    TransportUnavailable,
    handler,
)
from support.backends import private_server
from support.jobs import Job
from support.proxy import Proxy
from support.rabbit import channel_to, consumer_count
from support.servers import free_ports, rabbit_cluster
from support.waiting import wait_until

RESUMES_WITHIN = 10
SLACK = 2
"""What a loaded machine may add to a deadline."""

OTHER_KINDS = ["redis", "postgres", "mysql", "beanstalkd"]
ON_OUR_OWN_RABBIT = pytest.mark.xdist_group("private_rabbit")


@pytest.fixture(params=["amqp", *OTHER_KINDS])
def any_dsn(request, dsn_of):
    """By this name, `make_bus` deletes what was declared on RabbitMQ."""
    return dsn_of(request.param)


@pytest.fixture
def proxy(any_dsn):
    with Proxy(any_dsn) as proxy:
        yield proxy


@pytest.fixture(params=[pytest.param("amqp", marks=ON_OUR_OWN_RABBIT), *OTHER_KINDS])
def server(request):
    if request.param == "amqp":
        yield request.getfixturevalue("private_rabbit")
    else:
        with private_server(request.param) as server:
            yield server


def both_ways(bus):
    return bus.dispatch, lambda *args, **options: asyncio.run(bus.adispatch(*args, **options))


def raised_by_the_deadline(error, deadline, dispatch, message):
    started = time.monotonic()
    with pytest.raises(error):
        dispatch(message)
    return time.monotonic() - started < deadline + SLACK


def handled(project):
    return {run["number"] for run in project.runs()}


def test_after_a_server_is_killed_work_resumes_without_what_was_refused(server, project):
    bus = project.configure(server.url, send_timeout="2s")
    patient = project.configure(server.url)
    worker = project.start_worker()
    bus.setup()
    for dispatch in (*both_ways(bus), bus.dispatch):
        dispatch(Job(number=0))
    project.wait_for_runs(3)
    patient.dispatch(Job(number=1), delay=2)
    server.kill()
    try:
        worker.wait_for_log("Lost")
        # The first may be written before the connection's end is noticed, which leaves it in doubt.
        first = (TransportUnavailable, OutcomeUnknown)
        assert raised_by_the_deadline(first, 2, both_ways(bus)[1], Job(number=-1))
        for dispatch in both_ways(bus):
            assert raised_by_the_deadline(TransportUnavailable, 2, dispatch, Job(number=-1))
    finally:
        server.start()
    returned_at = time.time()
    patient.dispatch(Job(number=2))
    wait_until(lambda: 2 in handled(project), describe=worker.log)
    assert project.runs()[-1]["time"] - returned_at < RESUMES_WITHIN
    for number, dispatch in enumerate(both_ways(bus), start=3):
        dispatch(Job(number=number))
    wait_until(lambda: handled(project) >= {1, 2, 3, 4}, describe=worker.log)
    worker.stop()
    assert handled(project) == {0, 1, 2, 3, 4}


def test_after_a_flapping_link_the_worker_is_as_it_was(make_bus, any_dsn, proxy, app_name):
    slots = 10
    done, all_slots_busy = set(), threading.Barrier(slots, timeout=RESUMES_WITHIN)

    @handler
    def work(job: Job):
        if job.wait_for_gate and job.number not in done:
            all_slots_busy.wait()
        done.add(job.number)

    direct = make_bus(dsn=any_dsn)
    worker = make_bus(work, dsn=proxy.dsn, options={"lease": 3}).worker(time_limit=100)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(worker.run)
        try:
            direct.dispatch(Job(number=0))
            wait_until(lambda: done)
            for number in range(1, 6):
                proxy.refuse()
                direct.dispatch(Job(number=number))
                time.sleep(0.2)
                proxy.restore()
                gc.collect()
                time.sleep(0.4)
            direct.dispatch_many(Job(number=10 + n, wait_for_gate=True) for n in range(slots))
            wait_until(lambda: done >= set(range(10, 10 + slots)), RESUMES_WITHIN)
            wait_until(lambda: done >= set(range(6)), 45)  # One taken in a cut waits out its lease.
            if any_dsn.startswith("amqp"):
                assert consumer_count(any_dsn, f"{app_name}.async") == 1
        finally:
            worker.stop()
        assert running.result().failed == 0


def test_a_worker_gives_up_a_half_open_connection_and_drains_the_queue(project, any_dsn, proxy):
    direct = project.configure(any_dsn)
    project.configure(proxy.dsn, {"lease": "3s"})  # For what the old connection was handed.
    worker = project.start_worker()
    numbers = count()
    direct.dispatch(Job(number=next(numbers)))
    project.wait_for_runs(1)
    proxy.swallow()
    proxy.restore()
    swallowed_at = time.monotonic()
    # The server still hands messages to the old connection, so keep them coming.
    while handled(project) == {0}:
        assert time.monotonic() - swallowed_at < RESUMES_WITHIN, worker.log()
        direct.dispatch(Job(number=next(numbers)))
        time.sleep(0.25)
    proxy.cut()  # Spares the wait for the server to give up the old connection too.
    sent = set(range(next(numbers)))
    wait_until(lambda: handled(project) == sent, 45, worker.log)


def test_dispatch_into_silence_raises_by_its_deadline_and_works_afterwards(
    make_bus, any_dsn, proxy
):
    direct = make_bus(dsn=any_dsn)
    direct.setup()
    hasty, patient = make_bus(dsn=proxy.dsn, send_timeout=2), make_bus(dsn=proxy.dsn)
    for bus in (hasty, hasty, patient, patient):  # The second may open a connection of its own.
        bus.dispatch(Job())
    proxy.swallow()
    for dispatch in both_ways(hasty):
        assert raised_by_the_deadline((OutcomeUnknown, TransportUnavailable), 2, dispatch, Job())
    proxy.restore()
    for dispatch in both_ways(patient):  # Its connections are still half-open.
        assert dispatch(Job()).status == "sent"
    wait_until(lambda: direct.stats()["async"].ready == 6)


@pytest.mark.parametrize(
    ("kind", "in_the_clear"), [("postgres", "sslmode=disable"), ("mysql", "ssl-mode=DISABLED")]
)
def test_a_transaction_behind_a_dead_link_gives_up_its_locks(make_bus, dsn_of, kind, in_the_clear):
    dsn = dsn_of(kind)
    cache = make_bus(store=dsn).cache
    cache.put("total", 0)

    def add_one():
        with suppress(StoreError):
            return cache.increment("total")

    with Proxy(f"{dsn}&{in_the_clear}") as proxy:
        cut_off = make_bus(store=proxy.dsn).cache
        assert cut_off.get("total") == 0
        proxy.swallow_from = b"UPDATE 1\0" if kind == "postgres" else b"\3COMMIT"
        with pytest.raises(StoreError):
            cut_off.increment("total", 10**18)  # Too large for one statement.
        assert add_one() is None
        assert wait_until(add_one, 45) < 10


def with_hosts(dsn, *servers):
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    return dsn.replace(f"127.0.0.1:{servers[0].port}", hosts)


@pytest.mark.parametrize("scheme", ["beanstalkd", "sqs", "kombu+sqs", "kombu+amqp"])
def test_several_hosts_are_refused_where_there_is_no_failover(scheme):
    with pytest.raises(ConfigurationError, match="takes one host"):
        Bus(name="shop", transports={"t": f"{scheme}://127.0.0.1:1,127.0.0.1:2"})


def test_the_kombu_bridge_gives_up_a_half_open_connection(project, amqp_url):
    with Proxy(f"kombu+{amqp_url}") as proxy:
        bus = project.configure(proxy.dsn)
        worker = project.start_worker()
        try:
            bus.dispatch(Job(number=0))
            project.wait_for_runs(1)
            proxy.swallow()
            proxy.restore()
            bus.dispatch(Job(number=1))
            wait_until(lambda: 1 in handled(project), RESUMES_WITHIN, worker.log)
            worker.stop()
        finally:
            with channel_to(amqp_url) as channel:
                for suffix in ("", ".dlq", ".suspects", ".delayed"):
                    channel.queue_delete(f"{project.name}.async{suffix}")


class TestRabbitMq:
    @pytest.mark.parametrize("fault", [Proxy.refuse, Proxy.swallow])
    def test_a_first_host_that_is_down_leaves_time_for_the_next(self, make_bus, amqp_url, fault):
        make_bus(dsn=amqp_url).setup()
        with Proxy(amqp_url) as first, Proxy(amqp_url) as second:
            fault(first)
            bus = make_bus(dsn=with_hosts(first.dsn, first, second), send_timeout=4)
            assert [bus.dispatch(Job()).status for _ in range(3)] == ["sent"] * 3
            assert second.accepted == 2  # The I/O loop's, and the calling thread's.
            second.refuse()
            with pytest.raises(TransportUnavailable, match=f"{first.port}, .*{second.port}"):
                bus.stats()

    @pytest.mark.parametrize("fault", [Proxy.refuse, Proxy.swallow])
    def test_worker_and_producer_move_on_from_a_host_that_fails(self, project, amqp_url, fault):
        with Proxy(amqp_url) as first, Proxy(amqp_url) as second:
            bus = project.configure(with_hosts(first.dsn, first, second))
            worker = project.start_worker()
            bus.dispatch(Job(number=0)), bus.dispatch(Job(number=0))
            project.wait_for_runs(2)
            assert second.accepted == 0
            fault(first)
            bus.dispatch(Job(number=1))

            def has_moved_on():  # The broker hands some to the old connection, so keep them coming.
                bus.dispatch(Job(number=2))
                return 2 in handled(project)

            wait_until(has_moved_on, RESUMES_WITHIN, worker.log)
            first.cut()
            wait_until(lambda: 1 in handled(project), RESUMES_WITHIN, worker.log)

    def test_a_load_balancer_with_nothing_behind_it_is_an_outage(self, make_bus):
        with Proxy(f"amqp://127.0.0.1:{free_ports(1)[0]}") as balancer:
            for dispatch in both_ways(make_bus(dsn=balancer.dsn, send_timeout=1)):
                assert raised_by_the_deadline(TransportUnavailable, 1, dispatch, Job())

    def test_handlers_that_spin_are_not_taken_for_silence(self, make_bus, amqp_url):
        @handler
        def spin(job: Job):
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline:
                pass

        make_bus(dsn=amqp_url).dispatch_many([Job()] * 4)
        with Proxy(amqp_url) as proxy:
            bus = make_bus(spin, dsn=proxy.dsn, options={"connect_timeout": 2})
            assert bus.consume(limit=4, time_limit=30).handled == 4
            assert (bus.stats()["async"].ready, proxy.accepted) == (0, 1)

    @ON_OUR_OWN_RABBIT
    def test_an_alarm_is_waited_out_and_nothing_is_sent_twice(self, project, private_rabbit):
        def alarms():
            return private_rabbit.ctl("eval", "rabbit_alarm:get_alarms().")

        bus = project.configure(private_rabbit.url, {"connect_timeout": "2s"}, send_timeout="60s")
        worker = project.start_worker().ready()
        bus.dispatch(Job(number=0)), bus.dispatch(Job(number=1))
        with ThreadPoolExecutor() as threads:
            private_rabbit.ctl("set_vm_memory_high_watermark", "0.0001")
            try:
                wait_until(lambda: "memory" in alarms())
                sends = [
                    threads.submit(dispatch, Job(number=number))
                    for number, dispatch in enumerate(both_ways(bus), start=2)
                ]
                assert not wait(sends, timeout=5).done
            finally:
                private_rabbit.ctl("set_vm_memory_high_watermark", "0.6")
            assert [send.result().status for send in sends] == ["sent", "sent"]
        bus.dispatch(Job(number=4))
        wait_until(lambda: handled(project) == set(range(5)), describe=worker.log)
        worker.stop()
        assert (len(project.runs()), "Lost" in worker.log()) == (5, False)

    @ON_OUR_OWN_RABBIT
    @pytest.mark.timeout(240)
    def test_a_cluster_that_loses_the_queues_leader_loses_no_message(self, project, tmp_path):
        with rabbit_cluster(tmp_path, 3) as nodes:
            # A queue's first leader is the node that declares it, which is the first host.
            bus = project.configure(with_hosts(nodes[0].url, *nodes))
            accepted = {bus.dispatch(Job(number=0)).id}
            assert nodes[0].node in nodes[1].ctl("list_queues", "leader")
            worker = project.start_worker().ready()
            killing = threading.Timer(0.5, nodes[0].kill)
            killing.start()
            after_the_kill = 0
            while after_the_kill < 200:
                for dispatch in both_ways(bus):
                    with suppress(TransportError):
                        accepted.add(dispatch(Job()).id)
                        after_the_kill += not killing.is_alive()
            wait_until(lambda: {run["id"] for run in project.runs()} >= accepted, 60, worker.log)
            assert "Lost" in worker.log()
