"""Sending tasks to a real Celery worker, and handling those of a real Celery client."""

import json
import os
import subprocess
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

from messenger import Bus, ConfigurationError, Context, Message, handler
from support.celery_peer import celery_app
from support.rabbit import channel_to, publish
from support.waiting import wait_until


class Charge(Message, name="billing.charge"):
    order_id: int
    note: str = ""


class Typed(Message, name="billing.typed"):
    when: datetime
    amount: Decimal
    key: UUID
    blobs: list[bytes]


@pytest.fixture
def queue(app_name, amqp_url):
    yield f"{app_name}.tasks"
    with channel_to(amqp_url) as channel:
        channel.exchange_delete(f"{app_name}.tasks")


@pytest.fixture
def celery(amqp_url, queue):
    with celery_app(amqp_url, queue) as app:
        yield app


@pytest.fixture
def ours(make_bus, amqp_url, queue):
    """Makes our side, which notes each run in `.runs`."""

    def make(failures=0, **settings):
        @handler(name="note")
        async def note(message: Charge | Typed, context: Context):
            make.runs.append((message, context))
            if len(make.runs) <= failures:
                raise ValueError("not yet")

        tasks = {"dsn": amqp_url, "serializer": "celery", "options": {"queues": [queue]}}
        tasks["retry_strategy"] = {"delays": [0.01]}
        transports = {"async": tasks, **settings.pop("transports", {})}
        return make_bus(note, transports=transports, **settings)

    make.runs = []
    return make


def test_a_celery_worker_runs_what_we_send(ours, amqp_url, queue, tmp_path):
    bus = ours()
    first = bus.dispatch(Charge(order_id=1, note='é"'))  # Before Celery has declared anything.
    runs = tmp_path / "runs"
    runs.touch()
    environment = {"CELERY_URL": amqp_url, "CELERY_QUEUE": queue, "CELERY_RUNS": str(runs)}
    command = "-m celery -A support.celery_peer worker -P solo --without-mingle --without-gossip"
    with subprocess.Popen(
        [sys.executable, *command.split()], env=os.environ | environment, cwd=Path(__file__).parent
    ) as worker:
        try:
            wait_until(runs.read_text, timeout=60)
            bus.dispatch(Charge(order_id=2, note="fails once"), correlation_id="request-7")
            sent = time.time()
            bus.dispatch(Charge(order_id=3), delay=0.5)
            wait_until(lambda: runs.read_text().count("\n") == 4)
        finally:
            worker.kill()
    done = sorted(map(json.loads, runs.read_text().splitlines()), key=lambda run: run["order_id"])
    assert (done[0]["id"], done[0]["root_id"], done[0]["note"]) == (first.id, first.id, 'é"')
    assert [(r["retries"], r["root_id"]) for r in done[1:3]] == [(0, "request-7"), (1, "request-7")]
    assert done[3]["time"] >= sent + 0.5


def test_we_handle_a_celery_clients_task(ours, celery):
    task = celery.send_task("billing.charge", [7], {"note": "é"}, root_id="r", parent_id="p")
    celery.send_task("billing.charge", [8, "both"], retries=1)
    typed = Typed(
        when=datetime.now(UTC), amount=Decimal("1.10"), key=UUID(int=5), blobs=[b"a?>", b"\xff\xfe"]
    )
    celery.send_task("billing.typed", kwargs=dict(typed))
    ours().consume(limit=3, time_limit=30, concurrency=1)
    messages, (first, second, _) = zip(*ours.runs, strict=True)
    assert messages == (Charge(order_id=7, note="é"), Charge(order_id=8, note="both"), typed)
    assert (first.id, first.correlation_id, first.causation_id) == (task.id, "r", "p")
    assert (first.attempt, second.attempt) == (1, 2)


def test_a_task_waits_in_the_broker_for_its_eta(ours, celery):
    bus = ours()
    bus.setup()
    sent = time.time()
    celery.send_task("billing.charge", [1], countdown=1.5)
    celery.send_task("billing.charge", [2])
    wait_until(lambda: bus.consume(stop_when_empty=True, concurrency=1) and len(ours.runs) == 2)
    assert time.time() >= sent + 1.5
    assert [(message.order_id, context.attempt) for message, context in ours.runs] == [
        (2, 1),
        (1, 1),
    ]


@pytest.mark.parametrize("failure_transport", [None, "failed"])
def test_a_task_keeps_its_bytes_through_retry_parking_and_replay(
    ours, celery, sqlite_dsn, failure_transport
):
    bus = ours(failures=2, transports={"failed": sqlite_dsn}, failure_transport=failure_transport)
    task = celery.send_task("billing.charge", [7])
    bus.consume("async", limit=2, time_limit=30)
    [parked] = bus.failed.show()
    assert (parked.id, parked.type) == (task.id, "billing.charge")
    assert parked.body.startswith(b'[[7], {}, {"callbacks": null')
    bus.failed.retry(all=True)
    bus.consume("async", limit=1, time_limit=30)
    assert [(m.order_id, c.attempt) for m, c in ours.runs] == [(7, 1), (7, 2), (7, 1)]


def test_what_we_cannot_honour_is_parked_with_the_reason(ours, celery, amqp_url, queue):
    other = celery.signature("billing.charge", [2])
    reasons = {
        "has a chain": {"chain": [other]},
        "has a chord": {"chord": other},
        "has a link,": {"link": [other]},
        "has a link_error": {"link_error": [other]},
        "task_serializer='json'": {"serializer": "pickle"},
        "no compression": {"compression": "zlib"},
        "3 positional arguments": {"args": [1, "a", "b"]},
        "order_id: Input should be a valid integer": {"args": ["x"]},
        "`eta` is not": {"eta": "soon"},
    }
    expected = {
        celery.send_task("billing.charge", **{"args": [1]} | options).id: reason
        for reason, options in reasons.items()
    }
    task = {"task": "billing.charge", "id": "late", "expires": "2020-01-01T00:00:00"}
    publish(amqp_url, queue, b"[[1], {}, null]", task)
    publish(amqp_url, queue, b'{"task": "billing.charge"}', {}, message_id="old")
    expected |= {"late": "expired at 2020", "old": "protocol 2"}
    bus = ours()
    bus.consume(limit=len(expected), time_limit=30)
    errors = sorted(parked.error for parked in bus.failed.show())
    assert (len(errors), ours.runs) == (len(expected), [])
    assert [why for why in expected.values() if not any(why in error for error in errors)] == []


def test_celerys_default_queue_is_only_sent_to():
    bus = Bus(name="shop", transports={"tasks": "amqp://localhost"}, serializer="celery")
    assert bus.application.links["tasks"].queues == ()


def test_celery_on_redis_is_refused():
    with pytest.raises(ConfigurationError, match="only on RabbitMQ"):
        Bus(name="shop", transports={"tasks": "redis://localhost"}, serializer="celery")
