"""Traces and logs, as real processes write them."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from messenger import HeadersStamp
from support.jobs import Job

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def configure(project, dsn, **settings):
    """Gives a bus that has not imported `support.observed`, which changes a whole process."""
    bus = project.configure(dsn, **settings)
    text = project.file.read_text()
    project.file.write_text(text.replace("- support.jobs", "- support.jobs\n- support.observed"))
    project.environment["TRACED"] = "yes"
    return bus


def lines_of(project, name):
    file = project.root / name
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def spans_after_work(project):
    project.run("consume", "--stop-when-empty")
    return lines_of(project, "spans.jsonl")


def paths(spans):
    """Each span, as the operations that lead down to it."""
    by_id = {span["context"]["span_id"]: span for span in spans}

    def path(span):
        parent = by_id.get(span["parent_id"])
        return f"{path(parent) + ' > ' if parent else ''}{span['name'].split()[0]}"

    return Counter(map(path, spans))


def test_one_trace_runs_through_a_handler_its_follow_on_and_a_retry(project, durable_dsn):
    configure(project, durable_dsn)
    project.run("dispatch", "order", "{}", "--id", "first")
    spans = spans_after_work(project)
    assert paths(spans) == {
        "send": 1,
        "send > process": 1,
        "send > process > charge": 1,
        "send > process > send": 1,
        "send > process > send > process": 2,
    }
    send, queue = spans[0], f"{project.name}.async"
    system = durable_dsn.partition(":")[0].replace("amqp", "rabbitmq")
    assert (send["name"], send["kind"]) == (f"send {queue}", "SpanKind.PRODUCER")
    assert send["attributes"].items() >= {
        ("messaging.system", system),
        ("messaging.operation.name", "send"),
        ("messaging.operation.type", "send"),
        ("messaging.destination.name", queue),
        ("messaging.message.id", "first"),
    }
    first, failed, retried = (span for span in spans if span["kind"] == "SpanKind.CONSUMER")
    assert first["links"][0]["context"]["span_id"] == send["context"]["span_id"]
    assert (failed["status"]["status_code"], retried["status"]["status_code"]) == ("ERROR", "UNSET")
    assert failed["attributes"]["error.type"] == "ValueError"
    assert retried["attributes"]["messenger.attempt"] == 2


def test_a_chain_and_its_batch_share_a_trace(project, sqlite_dsn):
    configure(project, sqlite_dsn)
    script = [sys.executable, "-c", "import support.observed as o; o.send_workflow()"]
    subprocess.run(script, cwd=project.root, env=project.environment, check=True, timeout=60)
    project.run("dispatch", "flow", "{}")
    assert paths(spans_after_work(project)) == {
        "dispatch": 1,
        "dispatch > create": 4,
        "dispatch > create > process": 4,
        "send": 1,
        "send > process": 1,
        "send > process > dispatch": 1,
        "send > process > dispatch > create": 4,
        "send > process > dispatch > create > process": 4,
    }


def test_another_services_traceparent_is_continued_and_a_broken_one_ignored(project, sqlite_dsn):
    bus = configure(project, sqlite_dsn)
    for id, value in {"good": f"00-{TRACE}-{CALLER}-01", "bad": "00-x", "worse": 7}.items():
        bus.dispatch(Job(), id=id, stamps=[HeadersStamp(headers={"traceparent": value})])
    spans = {s["attributes"]["messaging.message.id"]: s for s in spans_after_work(project)}
    parents = {id: span["parent_id"] for id, span in spans.items()}
    assert parents == {"good": f"0x{CALLER}", "bad": None, "worse": None}
    assert spans["good"]["context"]["trace_id"] == f"0x{TRACE}"


def test_a_release_is_no_error(project, sqlite_dsn):
    configure(project, sqlite_dsn)
    project.run("dispatch", "patient", "{}")
    assert [span["status"]["status_code"] for span in spans_after_work(project)] == ["UNSET"] * 3


def test_tracing_can_be_switched_off_under_a_provider(project, sqlite_dsn):
    configure(project, sqlite_dsn, tracing=False)
    project.run("dispatch", "order", "{}")
    assert paths(spans_after_work(project)) == {"charge": 1}


def test_with_no_provider_opentelemetry_is_not_even_imported():
    script = (
        "import sys, messenger; bus = messenger.Bus(); "
        "assert not bus.application.code.dispatchers[None].policy.middleware; "
        "assert not {'opentelemetry', 'prometheus_client'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_logs_carry_the_id_and_a_final_failure_is_the_one_error(project, sqlite_dsn, log_format):
    configure(project, sqlite_dsn)
    for name in ("order", "note", "doomed"):
        project.run("dispatch", name, "{}", "--id", f"the-{name}")
    log = project.run("consume", "--stop-when-empty", "--log-format", log_format).stderr
    if log_format == "json":
        records = list(map(json.loads, log.splitlines()))
        own = {(each["message"], each["id"]) for each in records if each["logger"] == "shop"}
        assert own == {("Charged 0.", "the-order"), ("Noted.", "the-note")}
        [error] = [each for each in records if each["level"] == "error"]
        assert "in doom" in error["traceback"]
    else:
        assert "Charged 0. id=the-order\n" in log
        assert "Noted. id=the-note\n" in log
    assert "on_failure" in log
    assert lines_of(project, "errors.jsonl") == [["the-doomed", "ValueError('no such card')"]]
