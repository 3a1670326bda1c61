"""Faults that every backend with leases has to survive, and what SQL, SQS and kombu add."""

import asyncio
import os
import time
from collections import Counter
from contextlib import suppress
from statistics import median
from urllib.parse import urlsplit

import greenstalk
import psycopg
import pymysql
import pytest

from messenger import (
    Bus,
    ConfigurationError,
    Context,
    DispatchManyError,
    MessageRejected,
    TransportError,
    TransportUnavailable,
    handler,
)
from messenger.dsn import Dsn
from messenger.loops import call_io, start_io
from messenger.transport import TransportConfig
from messenger_transports.sql.postgres import PostgresTransport
from support.backends import private_server, run_sql
from support.jobs import Job
from support.proxy import Proxy
from support.servers import free_ports
from support.waiting import wait_until


@pytest.mark.parametrize("kind", ["redis", "postgres", "mysql", "beanstalkd"])
def test_workers_that_start_together_run_each_message_once(project, dsn_of, kind):
    bus = project.configure(dsn_of(kind))
    workers = [project.start_worker("--quiet") for _ in range(4)]
    bus.dispatch_many(Job(number=n) for n in range(2000))
    project.wait_for_runs(2000)
    wait_until(lambda: bus.stats()["async"].in_flight == 0)
    assert Counter(run["number"] for run in project.runs()) == Counter(range(2000))
    assert [(worker.process.poll(), "Lost" in worker.log()) for worker in workers] == [
        (None, False)
    ] * 4


@pytest.mark.parametrize("kind", ["redis", "postgres", "mysql", "beanstalkd", "sqs"])
def test_a_message_is_retried_parked_listed_and_replayed(project, dsn_of, kind):
    bus = project.configure(dsn_of(kind), retry={"max_retries": 1, "delay": "10ms"})
    bus.dispatch(Job(number=1, fail_times=1))
    doomed = bus.dispatch(Job(number=2, fail_times=9))
    summary = bus.consume(limit=4, time_limit=30)
    assert (summary.handled, summary.retried, summary.failed) == (1, 2, 1)
    assert [(each.id, each.attempts) for each in bus.failed.show()] == [(doomed.id, 2)]
    assert len(bus.failed.retry(doomed.id).replayed) == 1
    bus.consume(limit=1, time_limit=30)
    assert [run["attempt"] for run in project.runs() if run["id"] == doomed.id] == [1, 2, 1]
    assert bus.failed.show() == []


@pytest.mark.parametrize("kind", ["redis", "postgres", "mysql", "beanstalkd", "sqs"])
def test_live_work_outlasts_its_lease_and_dead_work_returns_after_one(project, dsn_of, kind):
    bus = project.configure(dsn_of(kind), {"lease": "2s"})
    bus.dispatch_many(Job(number=n, wait_for_gate=True) for n in range(2))
    bus.dispatch(Job(number=2), delay=3)
    holder = project.start_worker("--concurrency", 2)
    project.wait_for_runs(2)
    project.start_worker()
    assert sorted(run["number"] for run in project.wait_for_runs(3)) == [0, 1, 2]
    wait_until(lambda: time.time() > project.runs()[0]["time"] + 3.5)
    assert len(project.runs()) == 3
    holder.process.kill()
    killed_at = time.time()
    recovered = project.wait_for_runs(5)[3:]
    assert sorted((run["number"], run["attempt"]) for run in recovered) == [(0, 1), (1, 1)]
    assert recovered[-1]["time"] - killed_at < 5


@pytest.mark.parametrize("scheme", ["redis", "postgresql", "mysql", "beanstalkd", "sqs"])
def test_an_unreachable_server_is_one_paragraph_with_no_password(project, scheme):
    path = "/shop" if "sql" in scheme else ""
    project.configure(f"{scheme}://user:hunter2@127.0.0.1:{free_ports(1)[0]}{path}")
    error = project.error("consume")
    assert ("Cannot reach" in error, "hunter2" in error) == (True, False), error


@pytest.mark.parametrize("scheme", ["redis", "postgres", "mysql", "beanstalkd", "sqs"])
def test_an_unknown_option_or_a_missing_name_stops_start_up(scheme):
    dsn = f"{scheme}://127.0.0.1{'/shop' * (scheme == 'mysql')}"
    with pytest.raises(ConfigurationError, match="Did you mean 'lease'"):
        Bus(name="shop", transports={"t": f"{dsn}?leese=1s"})
    with pytest.raises(ConfigurationError, match="top-level `name`"):
        Bus(transports={"t": dsn})


@pytest.mark.parametrize(
    ("dsn", "driver", "extra"),
    [
        ("postgresql://127.0.0.1/shop", "psycopg", "postgres"),
        ("mysql://127.0.0.1/shop", "pymysql", "mysql"),
        ("beanstalkd://127.0.0.1", "greenstalk", "beanstalkd"),
        ("sqs://127.0.0.1", "botocore", "sqs"),
    ],
)
def test_a_missing_driver_names_its_extra(project, dsn, driver, extra):
    project.configure(dsn)
    (project.root / f"{driver}.py").write_text(f"raise ModuleNotFoundError(name={driver!r})")
    assert f"needs {driver}. Install messenger-py with its `{extra}` extra" in project.error(
        "debug"
    )


@pytest.mark.parametrize(
    ("kind", "size"), [("beanstalkd", 990_000), ("sqs", 1_040_000), ("mysql", 9_000_000)]
)
def test_a_body_that_could_not_also_be_parked_is_refused(make_bus, dsn_of, kind, size):
    if kind == "mysql":
        size = run_sql(dsn_of(kind), "SELECT @@max_allowed_packet")[0][0] // 2
    bus = make_bus(dsn=dsn_of(kind), max_body_size="1G")
    with pytest.raises(DispatchManyError) as raised:
        bus.dispatch_many([Job(), Job(text="x" * size), Job()])
    assert [(r.index, type(r.error)) for r in raised.value.refused] == [(1, MessageRejected)]
    assert bus.stats()["async"].ready == 2


def test_another_programs_large_beanstalkd_job_is_parked(project, dsn_of):
    dsn = dsn_of("beanstalkd")
    bus = project.configure(dsn)
    with greenstalk.Client(
        ("127.0.0.1", urlsplit(dsn).port), use=f"{project.name}.async"
    ) as client:
        client.put("x" * 990_000)
    assert bus.consume(stop_when_empty=True, time_limit=10).failed == 1
    assert [len(parked.body) for parked in bus.failed.show()] == [990_000]


@pytest.mark.parametrize("kind", ["redis", "beanstalkd"])
def test_a_process_with_a_shorter_lease_does_not_take_live_work(project, dsn_of, kind):
    project.configure(dsn_of(kind), {"lease": "5m"})
    project.start_worker().ready()
    hasty = project.configure(dsn_of(kind), {"lease": "1s"})
    hasty.dispatch(Job(wait_for_gate=True))
    project.wait_for_runs(1)
    assert project.start_worker("--time-limit", 3).process.wait(30) == 0
    assert len(project.runs()) == 1


def test_sends_that_time_out_on_a_stalled_database_do_not_arrive_later(make_bus, dsn_of, app_name):
    dsn = dsn_of("postgres")
    bus = make_bus(dsn=dsn, send_timeout=0.5)
    bus.setup()
    with psycopg.connect(dsn.partition("?")[0]) as blocker:
        blocker.execute(f"LOCK TABLE {app_name} IN SHARE MODE")
        for _ in range(3):
            with pytest.raises(TransportUnavailable):
                bus.dispatch(Job())
        bus.close()
    bus.dispatch(Job())
    assert bus.stats()["async"].ready == 1


def test_postgres_wakes_an_idle_worker_without_a_poll(make_bus, dsn_of, app_name, monkeypatch):
    monkeypatch.setattr("messenger_transports.sql.transport._POLL_WHILE_LISTENING", 3600)
    dsn = dsn_of("postgres")
    transport = PostgresTransport(TransportConfig("async", Dsn.parse(dsn), app_name))
    receiver = call_io(transport.receiver(f"{app_name}.async"))
    last_queries = "SELECT query FROM pg_stat_activity WHERE query = %s"
    try:
        for _ in range(3):
            waiting = start_io(receiver.receive(1, prefetch=1, wait=3600))
            wait_until(lambda: run_sql(dsn, last_queries, [f"LISTEN {app_name}_news"]))
            sent = make_bus(dsn=dsn).dispatch(Job())
            assert [delivery.id for delivery in waiting.result(30)] == [sent.id]
    finally:
        call_io(receiver.stop())
        call_io(transport.close())
    wait_until(lambda: not run_sql(dsn, last_queries, [f"LISTEN {app_name}_news"]))


def test_a_failure_transport_cannot_share_its_senders_queue():
    transports = dict.fromkeys(["async", "failed"], "redis://127.0.0.1/stream/group")
    with pytest.raises(ConfigurationError, match="share the queue 'group'"):
        Bus(transports=transports, failure_transport="failed")


def test_sqlalchemys_spelling_of_a_dsn_works(make_bus, dsn_of):
    for kind, driver in (("postgres", "psycopg"), ("mysql", "pymysql")):
        bus = make_bus(dsn=dsn_of(kind).replace("://", f"+{driver}://"))
        assert bus.dispatch(Job()).status == "sent"


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
class TestSqlServers:
    def test_the_printed_sql_makes_a_table_that_works(self, project, dsn_of, kind):
        dsn = dsn_of(kind)
        bus = project.configure(dsn, {"auto_setup": False})
        with pytest.raises(TransportError, match="messenger setup"):
            bus.dispatch(Job())
        for statement in project.run("setup", "--sql").stdout.split(";\n")[:-1]:
            run_sql(dsn, statement)
        bus.dispatch(Job())
        assert bus.consume(stop_when_empty=True).handled == 1

    def test_setup_warns_of_a_server_that_confirms_before_it_flushes(self, make_bus, kind):
        with private_server(kind) as server:
            assert make_bus(dsn=server.url).setup() == []
            if kind == "postgres":
                run_sql(server.url, "ALTER ROLE CURRENT_USER SET synchronous_commit = off")
            else:
                run_sql(server.url, "SET GLOBAL innodb_flush_log_at_trx_commit = 2")
            [warning] = make_bus(dsn=server.url).setup()
        assert "its crash can lose the newest" in warning

    def test_a_dropped_connection_is_replaced(self, project, dsn_of, kind):
        if os.environ.get(f"MESSENGER_TEST_{kind.upper()}_URL"):
            pytest.skip("it ends sessions, so it needs a server of the tests' own")
        dsn = dsn_of(kind)
        if kind == "postgres":
            sessions, end = (
                "SELECT pid FROM pg_stat_activity WHERE datname = current_database()",
                "SELECT pg_terminate_backend({})",
            )
        else:
            sessions, end = (
                "SELECT id FROM information_schema.processlist WHERE db = DATABASE()",
                "KILL {}",
            )
        before = set(run_sql(dsn, sessions))
        bus = project.configure(dsn)
        project.start_worker()
        bus.dispatch(Job(number=0))
        project.wait_for_runs(1)
        wait_until(lambda: bus.stats()["async"].in_flight == 0)
        ours = set(run_sql(dsn, sessions)) - before
        assert len(ours) >= 2
        for (session,) in ours:
            with suppress(pymysql.Error):  # One of them was the session that listed them.
                run_sql(dsn, end.format(session))
        bus.dispatch(Job(number=1))
        assert [run["number"] for run in project.wait_for_runs(2)] == [0, 1]

    @pytest.mark.parametrize("fault", [Proxy.refuse, Proxy.swallow])
    def test_worker_and_producer_move_on_to_the_next_host(self, project, dsn_of, kind, fault):
        with Proxy(dsn_of(kind)) as first, Proxy(dsn_of(kind)) as second:
            hosts = f":{first.port},127.0.0.1:{second.port}"
            bus = project.configure(first.dsn.replace(f":{first.port}", hosts), send_timeout="20s")
            worker = project.start_worker()
            bus.dispatch(Job(number=0))
            project.wait_for_runs(1)
            wait_until(lambda: bus.stats()["async"].in_flight == 0)
            assert second.accepted == 0
            fault(first)
            bus.dispatch(Job(number=1))
            wait_until(lambda: project.runs()[-1]["number"] == 1, describe=worker.log)

    def test_a_host_that_takes_no_writes_is_passed_over(self, make_bus, kind):
        with private_server(kind) as replica, private_server(kind) as primary:
            make_read_only = {
                "postgres": "ALTER DATABASE postgres SET default_transaction_read_only = on",
                "mysql": "SET GLOBAL read_only = 1",
            }
            run_sql(replica.url, make_read_only[kind])
            hosts = f":{replica.port},127.0.0.1:{primary.port}"
            bus = make_bus(dsn=replica.url.replace(f":{replica.port}", hosts))
            bus.dispatch(Job())
            assert run_sql(primary.url, "SELECT COUNT(*) FROM messenger_queue") == [(1,)]

    def test_a_batch_keeps_its_order_and_its_awkward_text(self, make_bus, dsn_of, kind):
        seen = []

        @handler
        def note(job: Job, context: Context):
            seen.append((context.id, job.text))

        sent = [(f"{n}'\"\\%s?{{é🐦", f"{n}'\0🐦" * n) for n in range(40)]
        bus = make_bus(note, dsn=dsn_of(kind))

        async def send_together():
            await asyncio.gather(*(bus.adispatch(Job(text=text), id=id) for id, text in sent))

        asyncio.run(send_together())
        bus.consume(stop_when_empty=True, concurrency=1)
        assert seen == sent

    def test_an_idle_worker_starts_new_and_newly_due_messages_promptly(self, project, dsn_of, kind):
        bus = project.configure(dsn_of(kind))
        project.start_worker().ready()
        waits = []
        for count, delay in enumerate([0, 0.1] * 5, start=1):
            due = time.time() + delay
            bus.dispatch(Job(), delay=delay)
            waits.append(project.wait_for_runs(count)[-1]["time"] - due)
        assert (min(waits) >= 0, median(waits) < 1) == (True, True)


def test_sqs_passes_on_a_delay_that_is_longer_than_it_allows(project, dsn_of, monkeypatch):
    bus = project.configure(dsn_of("sqs"))
    bus.dispatch(Job(number=0), delay=86400)
    assert bus.stats()["async"].delayed == 1
    monkeypatch.setattr("messenger_transports.bridge.sqs.SqsTransport.max_delay", 1)
    due = time.time() + 2.5
    bus.dispatch(Job(number=1), delay=2.5)
    while not project.runs():
        assert bus.consume(limit=1, time_limit=10).reason == "message limit reached"
    [run] = project.runs()
    assert (run["number"], run["attempt"], run["time"] >= due) == (1, 1, True)


def test_a_kombu_backend_that_cannot_keep_the_promises_is_refused_by_name(dsn_of):
    for scheme, complaint in {
        "redis": "Use redis://",
        "sqla": "Use postgresql://",
        "mongodb": "mongodb backend loses",
        "kafka": "not known to confirm",
    }.items():
        with pytest.raises(ConfigurationError, match=complaint):
            Bus(name="shop", transports={"t": f"kombu+{scheme}://127.0.0.1"})
    with Bus(name="bridged", transports={"t": f"kombu+{dsn_of('sqs')}"}) as bus:
        assert bus.dispatch(Job(), transport="t").status == "sent"
