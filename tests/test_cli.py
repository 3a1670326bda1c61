"""The commands, run as a person or a script runs them."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from messenger.loops import call_io
from messenger.transport import Packet
from support.jobs import Job
from support.rabbit import delete_topology
from support.servers import free_ports

REPOSITORY = Path(__file__).parents[1]


def test_init_overwrites_nothing(project):
    project.run("init")
    (project.root / "hello.py").write_text("# mine")
    assert "exists already" in project.error("init")
    assert (project.root / "hello.py").read_text() == "# mine"


@pytest.mark.parametrize("kind", ["sqlite", "amqp"])
def test_the_demo_handles_retries_parks_and_replays(project, dsn_of, kind, request):
    durable_dsn = dsn_of(kind)
    environment = {**project.environment, "MESSENGER_DSN": durable_dsn, "SHOP_NAME": project.name}
    if durable_dsn.startswith("amqp"):
        request.addfinalizer(
            lambda: delete_topology(durable_dsn, durable_dsn, project.name, [("async", {})])
        )
    demo = subprocess.run(
        [sys.executable, "-m", "examples.shop.demo"],
        cwd=REPOSITORY,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert demo.returncode == 0, demo.stdout
    outcomes = re.findall(r"(handled|retry|failed) +shop\.(\w+) id=\S+ attempt=(\d)", demo.stdout)
    assert ("handled", "send_receipt", "1") in outcomes
    assert ("handled", "charge_card", "3") in outcomes
    assert outcomes.index(("failed", "book_shipment", "4")) < outcomes.index(
        ("handled", "book_shipment", "1")
    )


def test_dispatch_stats_and_purge(project, durable_dsn):
    project.configure(durable_dsn)
    assert project.json("dispatch", "job", '{"number": 1}', "--id", "mine")["id"] == "mine"
    project.run("dispatch", "support.jobs.Job", "{}", "--delay", "1h")
    delayed, in_flight = (None, None) if durable_dsn.startswith("amqp") else (1, 0)
    expected = {"ready": 1, "delayed": delayed, "in_flight": in_flight, "failed": 0}
    assert project.json("stats") == {"async": expected}
    assert "Say which" in project.error("purge")
    purged = project.run("purge", "async")
    assert ("will still arrive" in purged.stderr) == (delayed is None)
    assert project.json("stats")["async"]["ready"] == 0


@pytest.mark.parametrize(
    "lines",
    [
        '{"number": 1}\n{"number": 2, "text": "a\u2028é"}\n',
        '\ufeff{"number": 1}\r\n\r\n  {"number": "2"}  ',
        '{"number": 1}\r{"number": 2}\r',
    ],
)
def test_json_lines_are_read_as_people_save_them(project, sqlite_dsn, lines):
    bus = project.configure(sqlite_dsn)
    assert project.run("dispatch", "job", stdin=lines).stdout == "Dispatched 2 job messages\n"
    bus.consume(stop_when_empty=True, concurrency=1)
    assert [run["number"] for run in project.runs()] == [1, 2]


@pytest.mark.parametrize(
    ("bad_line", "complaint"),
    [
        (b'{"number": "many"}', "number: Input should be a valid integer"),
        (b"{oops", "one JSON object a line"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "' + b"x" * 5000 + b'"}', "max_body_size"),
    ],
    ids=["invalid", "broken", "latin-1", "large"],
)
def test_one_bad_line_is_named_and_nothing_is_sent(project, sqlite_dsn, bad_line, complaint):
    bus = project.configure(sqlite_dsn, max_body_size="1k")
    error = project.error("dispatch", "job", stdin=b"{}\n\n" + bad_line + b"\n{}\n")
    assert ("Line 3" in error, complaint in error) == (True, True), error
    assert bus.stats()["async"].ready == 0


def test_failed_messages_are_shown_replayed_and_removed(project, durable_dsn):
    bus = project.configure(durable_dsn, retry={"max_retries": 1, "delay": "10ms"})
    for id in "abc":
        bus.dispatch(Job(fail_times=9, text=" [red]\x1b"), id=id)
    call_io(bus.application.links["async"].send([Packet("binary", b"\xff", {"type": "job"})]))
    bus.consume(stop_when_empty=True)

    listed = {entry["id"]: entry for entry in project.json("failed", "show")}
    assert listed.keys() == {"a", "b", "c", "binary"}
    expected = {"type": "job", "transport": "async", "attempts": 2}
    assert expected.items() <= listed["a"].items()
    assert json.loads(listed["a"]["body"])["fail_times"] == 9
    assert base64.b64decode(listed["binary"]["body_base64"]) == b"\xff"
    table = project.run("failed", "show", "--max", 2)
    assert (len(table.stdout.splitlines()), "first 2" in table.stderr) == (3, True)
    detail = project.run("failed", "show", "b").stdout
    assert "in run_job\n" in detail
    assert detail.endswith("ValueError: job 0 failed [red]\\x1b\n")
    assert project.json("failed", "show", "--since", "2999-01-01") == []
    assert len(project.json("failed", "show", "--since", "1h", "--type", "job")) == 4

    assert "Say which" in project.error("failed", "retry")
    assert "No failed message has the id z" in project.error("failed", "retry", "a", "z")
    assert project.json("failed", "remove", "b") == {"removed": ["b"]}
    assert project.json("stats")["async"].items() >= {"ready": 1, "failed": 2}.items()
    assert project.run("failed", "remove", "--all").stdout == "Removed 2 messages.\n"
    assert project.run("failed", "show").stdout == "No failed messages.\n"


def test_setup_reports_a_queue_that_a_broker_crash_can_empty(project, amqp_url):
    project.configure(amqp_url, {"queue_type": "classic"})
    assert f"{project.name}.async is a classic queue" in project.run("setup").stderr
    project.configure(amqp_url, name=f"{project.name}2")
    assert project.run("setup").stderr == ""


def test_debug_needs_no_broker_and_lists_unrouted_messages(project):
    project.configure("amqp://user:hunter2@127.0.0.1:1", routing={"job": "async"})
    text = project.run("debug").stdout
    assert "amqp://user:***@127.0.0.1:1" in text
    assert re.search(r"async_job.*\n +route +unrouted", text)
    job = project.json("debug")["messages"]["job"]
    assert (job["transports"], job["handlers"]) == (["async"], [{"name": "support.jobs.run_job"}])


@pytest.mark.parametrize(
    "command",
    [
        ["consume"],
        ["dispatch", "job", "{}"],
        ["stats"],
        ["setup"],
        ["purge", "async"],
        ["failed", "show"],
    ],
    ids=" ".join,
)
def test_an_unreachable_broker_is_one_paragraph_with_no_password(project, command):
    [port] = free_ports(1)
    project.configure(f"amqp://user:hunter2@127.0.0.1:{port}", send_timeout="500ms")
    error = project.error(*command)
    assert f"Cannot reach RabbitMQ at 127.0.0.1:{port}: Connection refused" in error
    assert "hunter2" not in error


def test_mistakes_are_one_paragraph(project, sqlite_dsn):
    assert "messenger init" in project.error("stats")
    project.configure(sqlite_dsn)
    assert "Did you mean 'job'" in project.error("dispatch", "jbo", "{}")
    assert "valid integer" in project.error("dispatch", "job", '{"number": "x"}')
    assert "Did you mean 'async'" in project.error("consume", "asinc")
    assert "Cannot read elsewhere.yaml" in project.error("stats", "--config", "elsewhere.yaml")
    (project.root / "broken.py").write_text("\nimport missing_dependency")
    project.file.write_text("handlers: [broken]")
    assert re.search(r"missing_dependency.*broken\.py, line 2", project.error("debug"))
    project.configure("in-memory://")
    assert "ends with this command" in project.error("dispatch", "job", "{}")
