"""Plain JSON from any client, users' own serializers, and messages that change shape."""

import asyncio
import json
import math
import re
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import redis

from messenger import (
    Bus,
    ConfigurationError,
    Context,
    HeadersStamp,
    Message,
    MessageRejected,
    handler,
)
from messenger import transport as ports
from messenger.serializers import RawMessage
from support.rabbit import publish
from support.waiting import wait_until

WIRE_FORMAT = Path(__file__).parents[1] / "docs" / "wire-format.md"


class Receipt(Message, name="shop.send_receipt"):
    order_id: int


class Refund(Message, name="shop.refund"):
    order_id: int


@pytest.fixture
def runs():
    return []


@pytest.fixture
def note(runs):
    """Fails each attempt at an order below zero."""

    @handler(name="note")
    async def note(message: Receipt | Refund, context: Context):
        runs.append((message, context))
        if message.order_id < 0:
            raise ValueError("no such order")

    return note


def drain(bus):
    bus.consume(stop_when_empty=True, time_limit=60, concurrency=1)


def test_the_type_is_the_header_else_the_property_else_the_default(
    make_bus, amqp_url, app_name, note, runs
):
    transport = {"dsn": amqp_url, "default_type": "shop.send_receipt"}
    bus = make_bus(note, transports={"async": transport})
    bus.setup()
    body, queue = b'{"order_id": 1}', f"{app_name}.async"
    publish(amqp_url, queue, body, {"type": "shop.refund"}, type="other")
    publish(amqp_url, queue, body, None, type="shop.refund")
    publish(amqp_url, queue, body, None)
    publish(amqp_url, queue, b"not JSON", None)
    drain(bus)
    assert [type(message) for message, _ in runs] == [Refund, Refund, Receipt]
    assert [context.envelope.last(HeadersStamp) for _, context in runs] == [None] * 3
    assert [(m.type, m.body) for m in bus.failed.show()] == [("shop.send_receipt", b"not JSON")]


@pytest.mark.parametrize("broker", ["amqp", "redis"])
def test_the_publishers_in_the_wire_format_work_as_printed(
    broker, dsn_of, make_bus, app_name, note, runs
):
    dsn = dsn_of(broker)
    make_bus.amqp_url = dsn if broker == "amqp" else None
    bus = make_bus(note, dsn=dsn)
    bus.setup()
    client = {"amqp": "pika", "redis": "redis"}[broker]
    listings = re.findall(r"```python\n(.*?)```", WIRE_FORMAT.read_text(), re.DOTALL)
    [code] = [listing for listing in listings if f"import {client}" in listing]
    code = re.sub(r'"\w+://localhost"', repr(dsn), code).replace("shop.async", f"{app_name}.async")
    exec(code, printed := {})
    drain(bus)
    [(message, context)] = runs
    assert (message, context.id) == (Receipt(order_id=7), printed["message_id"])
    assert context.correlation_id == "request-42"


def test_a_bare_redis_client_can_delay_a_message(make_bus, dsn_of, app_name, note, runs):
    due = time.time() + 0.5
    headers = json.dumps({"x-messenger": json.dumps({"v": 1, "due": math.ceil(due * 1000)})})
    entry = {"type": "shop.refund", "body": '{"order_id": 1}', "headers": headers}
    with redis.Redis.from_url(dsn := dsn_of("redis")) as client:
        client.xadd(f"{app_name}.async", entry)
    bus = make_bus(note, dsn=dsn)
    wait_until(lambda: drain(bus) or runs)
    assert time.time() >= due
    assert [message for message, _ in runs] == [Refund(order_id=1)]


class Zipped:
    """It uses `type` for something else, and sends on none of our headers."""

    def encode(self, message):
        if b"13" in message.body:
            raise ValueError("unlucky")
        event = {"name": message.headers["type"], "data": json.loads(message.body)}
        return RawMessage(zlib.compress(json.dumps(event).encode()), {"type": "zip"})

    def decode(self, message):
        assert message.headers["type"] == "zip"
        event = json.loads(zlib.decompress(message.body))
        return RawMessage(json.dumps(event["data"]).encode(), {"type": event["name"]})


@pytest.mark.parametrize("failure_transport", [None, "failed"])
def test_a_serializer_of_ones_own_needs_no_care_for_retries_or_replays(
    make_bus, any_dsn, tmp_path, note, runs, failure_transport
):
    work = {"dsn": any_dsn, "serializer": Zipped, "retry_strategy": {"delays": [0.01]}}
    transports = {"async": work, "failed": f"sqlite:///{tmp_path}/failed.db"}
    bus = make_bus(note, transports=transports, failure_transport=failure_transport)
    sent = bus.dispatch(Refund(order_id=-1))
    for _ in range(2):
        bus.consume("async", limit=2, time_limit=30)
        [parked] = bus.failed.show()
        assert (parked.id, parked.type) == (sent.id, "shop.refund")
        assert json.loads(zlib.decompress(parked.body))["data"] == {"order_id": -1}
        bus.failed.retry(all=True)
    assert [context.attempt for _, context in runs] == [1, 2, 1, 2]


def test_what_a_serializer_cannot_read_is_parked_and_replays_unchanged(
    make_bus, durable_dsn, note, runs
):
    plain, zipped = (make_bus(note, dsn=durable_dsn, serializer=s) for s in ("json", Zipped()))
    plain.dispatch(Refund(order_id=1))
    drain(zipped)
    [parked] = zipped.failed.show()
    assert parked.error.startswith("UndecodableMessage: The serializer raised AssertionError")
    zipped.failed.retry(all=True)
    drain(plain)
    assert [message for message, _ in runs] == [Refund(order_id=1)]


def test_what_was_parked_before_the_serializer_was_set_can_be_replayed(
    make_bus, durable_dsn, note, runs
):
    plain, zipped = (make_bus(note, dsn=durable_dsn, serializer=s) for s in ("json", Zipped()))
    zipped.dispatch(Refund(order_id=1))
    drain(plain)
    assert len(zipped.failed.retry(all=True).replayed) == 1
    drain(zipped)
    assert [message for message, _ in runs] == [Refund(order_id=1)]


async def test_what_a_serializer_cannot_write_is_refused_alone(make_bus, note, runs):
    bus = make_bus(note, serializer=Zipped)
    sends = (bus.adispatch(Refund(order_id=number)) for number in (12, 13, 14))
    _, refused, _ = await asyncio.gather(*sends, return_exceptions=True)
    assert (type(refused), "unlucky" in str(refused)) == (MessageRejected, True)
    await bus.aconsume(stop_when_empty=True, concurrency=1)
    assert [message.order_id for message, _ in runs] == [12, 14]


@pytest.mark.parametrize(
    ("serializer", "problem"),
    [("test_serializers.Zippd", "Did you mean 'Zipped'"), ("json.loads", "`encode` and `decode`")],
)
def test_a_wrong_serializer_stops_start_up(serializer, problem):
    with pytest.raises(ConfigurationError, match=problem):
        Bus(transports={"async": "in-memory://"}, serializer=serializer)


def test_a_serializer_changes_no_capability_and_json_adds_no_layer(make_bus, any_dsn):
    capabilities = [value for name, value in vars(ports).items() if name.startswith("Can")]
    plain, wrapped = (
        make_bus(dsn=any_dsn, serializer=serializer).application.links["async"].transport
        for serializer in ("json", Zipped)
    )
    assert type(plain).__module__.startswith("messenger_transports.")
    assert [isinstance(wrapped, c) for c in capabilities] == [
        isinstance(plain, c) for c in capabilities
    ]


class OldCustomer(Message, name="shop.customer"):
    name: str


class NewCustomer(Message, name="shop.customer_joined", aliases=["shop.customer"]):
    first: str
    last: str

    @classmethod
    def upgrade_payload(cls, payload):
        if "first" not in payload:
            payload["first"], payload["last"] = payload["name"].split()
        return payload


class WiderCustomer(Message, name="shop.customer"):
    name: str
    country: str = "unknown"


def worker_of(make_bus, dsn, version, runs, fails=False):
    @handler(name="welcome")
    async def welcome(message: version):
        runs.append(message)
        if fails:
            raise ValueError

    return make_bus(welcome, dsn=dsn)


def test_a_field_that_an_old_worker_does_not_know_survives_its_retry(make_bus, durable_dsn, runs):
    old = worker_of(make_bus, durable_dsn, OldCustomer, runs, fails=True)
    new = worker_of(make_bus, durable_dsn, WiderCustomer, runs)
    new.dispatch(WiderCustomer(name="Ada", country="uk"))
    old.consume(limit=1, time_limit=30), new.consume(limit=1, time_limit=30)
    old.dispatch(OldCustomer(name="Bo"))
    drain(new)
    assert [dict(message).get("country") for message in runs] == [None, "uk", "unknown"]


def test_an_old_payload_is_upgraded_and_one_too_new_waits_for_the_deploy(
    make_bus, durable_dsn, runs
):
    old, new = (worker_of(make_bus, durable_dsn, v, runs) for v in (OldCustomer, NewCustomer))
    new.dispatch(NewCustomer(first="Grace", last="Hopper"))
    drain(old)
    new.failed.retry(all=True)
    old.dispatch_many([OldCustomer(name="Ada Lovelace"), OldCustomer(name="Plato")])
    drain(new)
    assert [(m.first, m.last) for m in runs] == [("Grace", "Hopper"), ("Ada", "Lovelace")]
    [parked] = new.failed.show()
    assert (parked.body, "not enough values" in parked.error) == (b'{"name":"Plato"}', True)


def test_an_upgrade_that_forgets_to_return_says_so(make_bus, runs):
    @dataclass
    class Forgetful:
        @classmethod
        def upgrade_payload(cls, payload):
            payload.clear()

    bus = worker_of(make_bus, "in-memory://", Forgetful, runs)
    bus.dispatch(Forgetful())
    drain(bus)
    assert "must return the payload" in bus.failed.show()[0].error
