"""`bus.fake()`: what it records, and what its assertions say."""

import asyncio
import socket
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import Field

from messenger import (
    Batch,
    Bus,
    Chain,
    ConfigurationError,
    Context,
    Event,
    HeadersStamp,
    InvalidMessage,
    Message,
    MessageRejected,
    ReceivedStamp,
    RoutingError,
    Stamp,
    Status,
    Step,
    clock,
    handler,
)


class Ship(Message):
    order: int
    note: str = ""
    scratch: int = Field(default=0, exclude=True)


class Bill(Message):
    order: int


class Quote(Message):
    order: int


class Placed(Event):
    order: int


class Tenant(Stamp):
    name: str


@dataclass
class ForAnotherService:
    sku: str


@pytest.fixture
def ran():
    return []


@pytest.fixture
def bus(make_bus, ran):
    @handler
    def work(message: Ship | Bill | Quote | Placed):
        ran.append(message)
        return "done"

    @handler(queue_on="mail")
    def write(event: Placed):
        ran.append("mail")

    transports = {
        "jobs": {"dsn": "in-memory://", "options": {"queues": ["normal", "urgent"]}},
        "mail": "in-memory://",
        "now": "sync://",
    }
    routing = {Ship: "jobs", Bill: ["jobs", "mail"], ForAnotherService: "mail"}
    return make_bus(work, write, transports=transports, routing=routing)


@pytest.fixture
def fake(bus):
    with bus.fake() as fake:
        yield fake


def failure(assertion, *arguments, **options):
    with pytest.raises(AssertionError) as raised:
        assertion(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize("scheme", ["amqp", "redis", "postgresql"])
def test_it_needs_no_server_for_transports_or_the_store(scheme, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"127.0.0.1:{server.getsockname()[1]}"
        (tmp_path / "messenger.yaml").write_text(
            f"name: shop\nstore: redis://{address}/0\n"
            f"transports: {{jobs: '{scheme}://{address}/0'}}\nrouting: {{'*': jobs}}\n"
        )
        with Bus.from_yaml(tmp_path / "messenger.yaml") as bus, bus.fake() as fake:
            bus.dispatch(Ship(order=1), unique=True)
            asyncio.run(bus.adispatch(Ship(order=2)))
            bus.dispatch_many([Ship(order=3)])
            bus.dispatch(Batch([Ship(order=4)]))
            assert bus.cache.remember("key", 60, lambda: 5) == 5
            assert [ship.order for ship in fake.dispatched(Ship, queue="shop.jobs")] == [1, 2, 3, 4]
            assert bus.stats()["jobs"].ready == 4
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_real_transport_store_and_clock_come_back(make_bus, durable_dsn, dsn_of):
    bus = make_bus(dsn=durable_dsn, store=dsn_of("sqlite"))
    bus.dispatch(Ship(order=1))
    bus.cache.put("key", "real")
    skipped = clock.skipped()
    with bus.fake() as fake:
        assert (bus.stats()["async"].ready, bus.cache.get("key")) == (0, None)
        bus.dispatch(Ship(order=2))
        bus.cache.put("key", "fake")
        fake.advance(timedelta(days=1))
    bus.dispatch(Ship(order=3))
    assert (bus.purge(), bus.cache.get("key")) == ({"async": 2}, "real")
    assert clock.skipped() == skipped
    assert fake.dispatched() == [Ship(order=2)]
    with pytest.raises(RuntimeError, match="restored"):
        fake.drain()


def test_fakes_nest_and_may_be_restored_in_any_order(bus, make_bus):
    skipped = clock.skipped()
    outer, other, inner = bus.fake(), make_bus().fake(), bus.fake()
    for fake in (other, inner):
        fake.advance(100)
    bus.dispatch(Ship(order=1))
    bus.dispatch(Quote(order=1))
    outer.restore()
    other.restore()
    bus.dispatch(Ship(order=2))
    assert (outer.dispatched(), inner.dispatched()) == ([], [Ship(order=1), Quote(order=1)])
    assert (bus.stats()["jobs"].ready, clock.skipped()) == (1, skipped)


def test_it_refuses_what_the_real_bus_would(bus, fake, make_bus):
    with pytest.raises(InvalidMessage):
        bus.dispatch(ForAnotherService(sku=object()))
    with pytest.raises(RoutingError):
        bus.dispatch(Ship(order=1), queue="nowhere")
    fake.assert_nothing_dispatched()
    storeless = Bus(name="shop", transports={"jobs": "amqp://localhost"})
    with storeless.fake(), pytest.raises(ConfigurationError, match="needs a store"):
        storeless.lock("report")


def test_a_message_is_read_back_from_its_bytes_after_the_middleware(make_bus):
    async def stamp(envelope, call_next):
        if envelope.message.order == 13:
            return envelope
        return await call_next(envelope.with_stamps(Tenant(name="acme")))

    bus = make_bus(middleware=[stamp])
    with bus.fake() as fake:
        sent = bus.dispatch(Ship(order=1, scratch=9))
        bus.dispatch(Ship(order=13))
        bus.dispatch(Ship(order=2), when=False)
    [envelope] = fake.envelopes(Ship)
    assert (envelope.id, envelope.message.scratch) == (sent.id, 0)
    assert envelope.last(Tenant) == Tenant(name="acme")


def test_a_transports_serializer_still_has_its_say(make_bus):
    bus = make_bus(transports={"async": {"dsn": "amqp://localhost", "serializer": "symfony"}})
    with bus.fake() as fake, pytest.raises(MessageRejected, match="PHP has no class"):
        bus.dispatch(Ship(order=1))
    fake.assert_nothing_dispatched()


def test_a_message_is_found_by_class_instance_or_predicate(bus, fake, ran):
    bus.dispatch_many([Ship(order=1), Ship(order=2), ForAnotherService("a")])
    assert fake.assert_dispatched(Ship, times=2) == Ship(order=1)
    assert fake.assert_dispatched(Ship, lambda ship: ship.order == 2, times=1) == Ship(order=2)
    assert fake.assert_dispatched(lambda m: hasattr(m, "sku")) == ForAnotherService("a")
    fake.assert_dispatched(Ship(order=2))
    for absent in (Bill, Ship(order=3), lambda m: m is None):
        fake.assert_not_dispatched(absent)
        assert "to be dispatched" in failure(fake.assert_dispatched, absent)
    for present in (Ship, Ship(order=1), lambda m: m == Ship(order=1)):
        assert "not to be dispatched" in failure(fake.assert_not_dispatched, present)
    assert ran == []
    fake.clear()
    fake.assert_nothing_dispatched()


def test_a_message_is_found_by_where_and_when_it_went(bus, fake):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    bus.dispatch(Ship(order=1))
    bus.dispatch(Ship(order=2), queue="urgent", delay=60, routing_key="eu")
    bus.dispatch(Ship(order=3), transport="mail", at=tomorrow)
    bus.dispatch(Ship(order=4), transport="now")
    bus.handle(Ship(order=5))

    def orders(**where):
        return [ship.order for ship in fake.dispatched(Ship, **where)]

    assert (orders(transport="jobs"), orders(transport="now")) == ([1, 2], [4])
    assert (orders(transport=None), orders(queue="normal")) == ([5], [1])
    assert orders(delay=timedelta(minutes=1)) == orders(routing_key="eu") == [2]
    assert (orders(delay=0), orders(at=tomorrow)) == ([1, 4, 5], [3])


def test_one_dispatch_counts_once_however_many_places_it_goes(bus, fake):
    bus.dispatch(Bill(order=1), id="same")
    bus.dispatch(Bill(order=1), id="same")
    for where in ({}, {"transport": "jobs"}, {"transport": "mail"}):
        fake.assert_dispatched(Bill, times=2, **where)


@pytest.mark.parametrize("message", [Ship(order=1), Chain([Ship(order=1)])])
def test_a_duplicate_is_not_recorded(bus, fake, message):
    assert [bus.dispatch(message, unique="key").status for _ in "12"][1] is Status.DUPLICATE
    fake.assert_dispatched(Ship, times=1)
    assert [chain.steps for chain in fake.chains.values()] == [[Ship(order=1)]] * (
        isinstance(message, Chain)
    )


def test_what_has_no_route_runs_inline_and_is_recorded(bus, fake, ran):
    assert bus.dispatch(Quote(order=1)).result == "done"
    bus.dispatch(Placed(order=2))
    assert ran == fake.dispatched() == [Quote(order=1), Placed(order=2)]
    fake.assert_dispatched(Placed, transport="mail", times=1)


def test_what_is_muted_is_recorded_and_does_not_run(bus, ran):
    with bus.fake(mute=[Event]) as fake:
        bus.dispatch_many([Placed(order=1), Quote(order=2)])
        fake.drain()
    assert (fake.dispatched(Placed), ran) == ([Placed(order=1)], [Quote(order=2)])


def test_a_failure_says_what_was_dispatched_instead(bus, fake):
    assert failure(fake.assert_dispatched, Ship).endswith("\nNothing was dispatched.")
    bus.dispatch(Quote(order=1))
    bus.dispatch(Ship(order=2), delay=90)
    assert failure(fake.assert_dispatched, Ship, queue="urgent", times=2) == (
        "Expected Ship [queue='urgent'] to be dispatched twice, but it was not.\n"
        "Dispatched:\n"
        "  Ship(order=2, note='', scratch=0)  [transport='jobs', queue='normal', delay=1.5m]\n"
        "  Quote(order=1)  [inline]"
    )
    assert "Quote(order=1)" in failure(fake.assert_nothing_dispatched)
    bus.dispatch_many(Ship(order=n, note="x" * 10_000) for n in range(100))
    assert len(said := failure(fake.assert_nothing_dispatched)) < 10_000
    assert said.endswith("and 82 more")


def test_a_mistake_in_an_assertion_cannot_make_it_pass(fake):
    for what, where, error, says in [
        (Ship, {"transport": "job"}, ValueError, "'jobs'"),
        (Ship, {"queue": "urgnet"}, ValueError, "'urgent'"),
        (Ship, {"dealy": 1}, TypeError, "'delay'"),
        ("Ship", {}, TypeError, "message class"),
        (Chain([Ship]), {}, TypeError, "assert_chained"),
        (Batch, {}, TypeError, "assert_batched"),
    ]:
        with pytest.raises(error, match=says):
            fake.assert_not_dispatched(what, **where)


def test_a_chain_is_matched_step_by_step(bus, fake):
    fake.assert_nothing_chained()
    steps = [Ship(order=1), Step(Ship(order=2), delay=5), Batch([Ship(order=3)])]
    sent = bus.dispatch(Chain(steps, catch=Quote(order=4)))
    assert fake.assert_chained([Ship, Ship(order=2), Batch([Ship])], catch=Quote) == sent.id
    assert fake.dispatched() == [Ship(order=1)]
    for wrong in ([Ship, Ship], [Ship, Ship(order=9), Batch], [Ship, Ship, Batch([Bill])]):
        assert "Chain([Ship(order=1, " in failure(fake.assert_chained, wrong)
    assert "catch=Quote(order=4)" in failure(fake.assert_chained, catch=Bill)
    assert "Expected no chain" in failure(fake.assert_nothing_chained)


def test_a_batch_is_matched_by_its_members_name_and_callbacks(bus, fake):
    fake.assert_nothing_batched()
    members = (Ship(order=n) for n in range(50))
    bus.dispatch(Batch(members, name="import", then=[Ship(order=50), Quote(order=51)]))
    id = fake.assert_batched([Ship] * 50, name="import", then=[Ship, Quote])
    assert bus.find_batch(id).pending == len(fake.batches[id].members) == 50
    for wrong in ({"name": "export"}, {"then": Ship}, {"catch": Ship}, {"members": [Ship]}):
        assert "name='import'" in failure(fake.assert_batched, **wrong)
    assert "Expected no batch" in failure(fake.assert_nothing_batched)


def test_a_chain_that_runs_inline_is_recorded_once(bus, fake):
    bus.dispatch(Chain([Quote(order=1), Quote(order=2)]))
    fake.assert_chained([Quote, Quote])
    assert fake.dispatched(transport=None) == [Quote(order=1), Quote(order=2)]


def test_a_deferred_message_is_recorded_once(make_bus, ran):
    @handler
    def work(message: Ship):
        ran.append(message)

    bus = make_bus(work, transports={"later": "deferred://"}, routing={Ship: "later"})
    with bus.fake() as fake:
        bus.dispatch(Ship(order=1))
    assert fake.dispatched(transport="later") == fake.dispatched() == ran == [Ship(order=1)]


@pytest.mark.parametrize("kind", ["topic", "direct", "fanout", "headers"])
def test_an_exchange_reaches_the_same_queues_as_on_rabbitmq(make_bus, amqp_url, app_name, kind):
    queues = {
        f"{app_name}.a": {"binding_keys": ["eu.*"], "binding_arguments": {"zone": "eu"}},
        f"{app_name}.b": {"binding_keys": ["eu.fr", "us"], "binding_arguments": {"zone": "us"}},
        f"{app_name}.c": {
            "binding_keys": ["#", "eu.de"],
            "binding_arguments": {"x-match": "any", "zone": "eu", "size": 3},
        },
    }
    exchange = {"name": app_name, "type": kind}
    check_bindings(make_bus, amqp_url, {"exchange": exchange, "queues": queues})


def test_a_shared_stream_reaches_the_same_queues_as_on_redis(make_bus, dsn_of, app_name):
    queues = {f"{app_name}.a": {"binding_keys": ["eu.*"]}, f"{app_name}.b": {}}
    check_bindings(make_bus, dsn_of("redis"), {"stream": app_name, "queues": queues})


def check_bindings(make_bus, dsn, options):
    queues = options["queues"]

    def reached(consume):
        for order, key in enumerate(["eu.fr", "eu.de", "us"]):
            zone = HeadersStamp(headers={"zone": key[:2]})
            bus.dispatch(Ship(order=order), routing_key=key, stamps=[zone])
        seen.clear()
        consume()
        return sorted(seen)

    @handler
    def note(message: Ship, context: Context):
        seen.append((message.order, context.envelope.last(ReceivedStamp).queue))

    seen, bus = [], make_bus(note, dsn=dsn, options=options)
    with bus.fake() as fake:
        faked = reached(fake.drain)
    assert faked == reached(lambda: bus.consume(limit=len(faked), time_limit=20))
    assert bus.stats()["async"].ready == 0
    assert faked == sorted((s.order, q) for q in queues for s in fake.dispatched(Ship, queue=q))
