"""`consume --http`: metrics, liveness and readiness, on real processes."""

import signal
import socket
import sqlite3
import time
from contextlib import closing

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.jobs import Job
from support.proxy import Proxy
from support.servers import free_ports
from support.waiting import wait_until


class Endpoint:
    def __init__(self, client):
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        self._client = client

    def get(self, path):
        try:
            response = self._client.get(f"http://{self.address}{path}")
        except httpx2.ConnectError:
            return None
        return response.status_code, response.text.strip()

    def wait_for(self, state, timeout=30):
        expected = (200 if state == "consuming" else 503, state)
        wait_until(lambda: self.get("/readyz") == expected, timeout, lambda: self.get("/readyz"))
        assert self.get("/healthz") == (200, "alive")

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return [s for s in samples if s.name == name and s.labels.items() >= labels.items()]

    def total(self, name="messenger_messages_total", **labels):
        return sum(sample.value for sample in self.samples(name, **labels))


@pytest.fixture
def http():
    with httpx2.Client(trust_env=False, timeout=20) as client:
        yield Endpoint(client)


def test_metrics_count_outcomes_and_times(project, sqlite_dsn, http):
    bus = project.configure(sqlite_dsn, statistics=False)
    sent_at = time.time()
    bus.dispatch_many([*[Job()] * 2000, Job(fail_times=9), Job(wait_for_gate=True)])
    project.start_worker("--http", http.address, "--quiet")
    http.wait_for("consuming")
    wait_until(lambda: http.total() == 2004)
    counts = http.samples("messenger_messages_total", transport="async", type="job")
    outcomes = {each.labels["outcome"]: each.value for each in counts}
    assert outcomes == {"handled": 2000, "retry": 3, "failed": 1, "released": 0, "discarded": 0}
    assert http.total("messenger_run_seconds_bucket", le="60.0") == 2004
    waits = http.total("messenger_wait_seconds_count")
    assert waits == pytest.approx(2004, rel=0.3)
    assert 0.05 < http.total("messenger_wait_seconds_sum") / waits < time.time() - sent_at
    assert (http.total("messenger_busy_slots"), http.total("messenger_slots")) == (1, 10)
    assert http.get("/")[0] == 404


def test_made_up_type_names_share_one_label(project, sqlite_dsn, http):
    project.configure(sqlite_dsn).dispatch_many([Job()] * 50)
    with closing(sqlite3.connect(project.root / "queue.db")) as database, database:
        database.execute("UPDATE messenger_queue SET headers = json_object('type', 'x' || id)")
    project.start_worker("--http", http.address)
    http.wait_for("consuming")
    wait_until(lambda: http.total(outcome="failed") == 50)
    assert {each.labels["type"] for each in http.samples("messenger_messages_total")} == {"unknown"}


def test_counters_add_up_over_processes_and_outlive_them(project, sqlite_dsn, http):
    bus = project.configure(sqlite_dsn)
    bus.dispatch_many([Job()] * 25)
    supervisor = project.start_worker("--http", http.address, "--processes", 2, "--limit", 10)
    http.wait_for("consuming")
    seen = []
    wait_until(lambda: seen.append(http.total()) or seen[-1] == 25, 60)
    assert seen == sorted(seen)
    wait_until(lambda: http.total("messenger_workers", state="consuming") == 2)
    for child in supervisor.children():
        child.suspend()
    http.wait_for("silent")
    for child in supervisor.children():
        child.kill()
    http.wait_for("consuming")
    assert (http.total(), http.total("messenger_workers")) == (25, 2)
    supervisor.stop()


def test_it_is_not_ready_while_starting_paused_or_stopping(project, dsn_of, http):
    with Proxy(dsn_of("redis")) as proxy:
        bus = project.configure(f"sqlite:///{project.root}/queue.db", store=proxy.dsn)
        proxy.refuse()
        worker = project.start_worker("--http", http.address).ready()
        http.wait_for("starting")
        proxy.restore()
        http.wait_for("consuming")
        bus.pause()
        http.wait_for("paused")
        bus.resume()
        bus.dispatch(Job(wait_for_gate=True))
        project.wait_for_runs(1)
        worker.process.send_signal(signal.SIGTERM)
        http.wait_for("stopping")


@pytest.mark.parametrize(
    ("any_dsn", "fault", "is_full"),
    [
        ("amqp", "refuse", False),
        ("amqp", "swallow", True),  # Its connection notices by itself, full or not.
        ("redis", "refuse", False),
        ("redis", "swallow", False),
        ("redis", "swallow", True),
    ],
    indirect=["any_dsn"],
)
def test_it_is_not_ready_without_its_broker(project, any_dsn, sqlite_dsn, http, fault, is_full):
    options = {} if any_dsn.startswith("amqp") else {"lease": "3s"}
    with Proxy(any_dsn) as proxy:
        bus = project.configure(any_dsn, options, store=sqlite_dsn)
        project.file.write_text(project.file.read_text().replace(any_dsn, proxy.dsn))
        bus.dispatch(Job(wait_for_gate=is_full))
        project.start_worker("--http", http.address, "--concurrency", 1)
        project.wait_for_runs(1)
        http.wait_for("consuming")
        getattr(proxy, fault)()
        http.wait_for("disconnected", 15)
        proxy.restore()
        proxy.cut()
        project.open_gate()
        http.wait_for("consuming")


def test_a_bad_address_is_explained(project, sqlite_dsn):
    project.configure(sqlite_dsn)
    assert "HOST:PORT" in project.run("consume", "--http", "localhost", check=False).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {address}" in project.error("consume", "--http", address)
