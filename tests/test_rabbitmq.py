"""What is particular to RabbitMQ: exchanges, the delay ladder, and the broker's own refusals."""

import asyncio
import gc
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime

import pika
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from messenger import (
    Bus,
    Context,
    HeadersStamp,
    Message,
    MessageRejected,
    OutcomeUnknown,
    TransportError,
    handler,
)
from messenger.transport import Packet
from messenger_transports.amqp import ladder
from support.jobs import Job
from support.rabbit import channel_to, publish
from support.waiting import wait_until


class Placed(Message, name="shop.placed"):
    number: int = 0


class Shipped(Message, name="shop.shipped"):
    pass


def drain(bus, *transports):
    return bus.consume(*transports, stop_when_empty=True, time_limit=60)


@handler
async def accept(message: Placed | Shipped): ...


def ready(url, queue):
    with channel_to(url) as channel:
        return channel.queue_declare(queue, passive=True).method.message_count


@given(st.floats(0.0001, ladder.MAX_DELAY), st.floats(0, 0.2))
def test_the_stops_of_a_delay_are_never_short_nor_much_longer(delay, share):
    stops = ladder.stops(delay, delay * share)
    assert list(stops) == sorted(set(stops), reverse=True)
    assert delay * 1000 - 0.001 <= sum(stops) <= delay * 1000 + max(delay * share * 1000, 20)


def test_a_message_is_bare_persistent_json_in_a_quorum_queue(make_bus, amqp_url, app_name):
    bus = make_bus(dsn=amqp_url)
    ids = [bus.dispatch(Placed(number=7)).id for _ in range(2)]  # By the loop, then by kombu.
    with channel_to(amqp_url) as channel:
        for id in ids:
            _, properties, body = channel.basic_get(f"{app_name}.async", auto_ack=True)
            properties.headers.pop("x-delivery-count", None)
            assert (body, properties.headers) == (b'{"number":7}', {"type": "shop.placed"})
            assert (properties.delivery_mode, properties.message_id) == (2, id)
            assert properties.content_type == "application/json"
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="quorum"):
            channel.queue_declare(
                f"{app_name}.async",
                durable=True,
                arguments={
                    "x-queue-type": "classic",
                    "x-dead-letter-exchange": f"{app_name}.async.dlq",
                    "x-overflow": "reject-publish",
                    "x-delivery-limit": 2**31 - 1,
                    "x-dead-letter-strategy": "at-least-once",
                },
            )


def test_another_clients_message_needs_only_a_type_header(project, amqp_url):
    bus = project.configure(amqp_url)
    bus.setup()
    odd = {"type": "job", "bytes": b"\xff", "when": {"at": datetime(2030, 1, 1)}, "CC": ["other"]}
    publish(amqp_url, f"{project.name}.async", b'{"number": 3, "fail_times": 1}', odd)
    drain(bus)
    first, second = project.runs()
    assert (first["number"], first["id"], second["attempt"]) == (3, second["id"], 2)


def test_properties_that_the_client_cannot_decode_stall_nothing(project, amqp_url):
    bus = project.configure(amqp_url)
    bus.setup()
    queue = f"{project.name}.async"
    publish(amqp_url, queue, b'{"number": 1}', {"type": "job"}, timestamp=time.time_ns())
    publish(amqp_url, queue, b'{"number": 2}', {"type": "job"}, message_id=b"\xff" * 200)
    publish(amqp_url, queue, b'{"number": 3}', {"type": "job", b"\xff": "x"})
    bus.dispatch(Job(number=4))
    bus.consume(limit=4, time_limit=20)
    assert sorted(run["number"] for run in project.runs()) == [1, 2, 4]
    assert [parked.body for parked in bus.failed.show()] == [b'{"number": 3}']


def test_being_handed_back_many_times_does_not_park_a_message(make_bus, amqp_url, app_name):
    bus = make_bus(accept, dsn=amqp_url)
    bus.dispatch(Placed())
    with channel_to(amqp_url) as channel:
        for _ in range(60):
            delivery = wait_until(lambda: channel.basic_get(f"{app_name}.async")[0])
            channel.basic_nack(delivery.delivery_tag)
    assert bus.consume(limit=1, time_limit=10).handled == 1


def test_a_bus_that_is_dropped_in_mid_call_finishes_it_and_then_disconnects(project, amqp_url):
    bus = project.configure(amqp_url, retry={"max_retries": 0})
    bus.dispatch_many([Job(fail_times=1)] * 100)
    bus.consume(limit=100)
    bus.close()
    gc.collect()
    before = len(psutil.Process().net_connections())
    failed = Bus.from_yaml(project.file).failed
    assert len(failed.show()) == 100
    with ThreadPoolExecutor() as threads:
        replay = threads.submit(failed.retry, all=True)
        gc.collect()
        assert len(replay.result().replayed) == 100
    del failed, replay
    gc.collect()
    wait_until(lambda: len(psutil.Process().net_connections()) <= before)


@pytest.mark.parametrize("delay", [None, 0.05])
@pytest.mark.parametrize(
    ("kind", "bindings", "options", "expected"),
    [
        ("fanout", [None, None], {}, [1, 1]),
        ("topic", [{"binding_keys": ["shop.*"]}, {"binding_keys": ["shop.shipped"]}], {}, [1, 0]),
        ("direct", [{"binding_keys": "x"}, {"binding_keys": "y"}], {"routing_key": "y"}, [0, 1]),
        ("direct", [None, None], {}, [1, 0]),
        (
            "headers",
            [
                {"binding_arguments": {"x-match": "all", "region": region}}
                for region in ("eu", "us")
            ],
            {"stamps": [HeadersStamp(headers={"region": "us"})]},
            [0, 1],
        ),
    ],
)
def test_an_exchange_routes_by_its_bindings_now_or_after_a_delay(
    make_bus, amqp_url, app_name, kind, bindings, options, expected, delay
):
    queues = dict(zip((f"{app_name}.a", f"{app_name}.b"), bindings, strict=True))
    bus = make_bus(dsn=amqp_url, options={"exchange": {"type": kind}, "queues": queues})
    bus.dispatch(Placed(), delay=delay, **options)
    wait_until(lambda: [ready(amqp_url, queue) for queue in queues] == expected)
    assert bus.stats()["async"].ready == sum(expected)


def test_two_transports_on_symfonys_usual_dsn_share_nothing(make_bus, amqp_url, app_name):
    dsn = f"{amqp_url.rsplit('/', 1)[0] if amqp_url.count('/') > 2 else amqp_url}/%2f/{app_name}"
    bus = make_bus(transports={"async": dsn, "other": dsn})
    bus.setup()
    bus.dispatch(Placed())
    assert [stats.ready for stats in bus.stats().values()] == [1, 0]


@pytest.mark.parametrize("kind", ["fanout", "topic"])
def test_one_subscribers_retry_or_replay_reaches_no_other(make_bus, amqp_url, app_name, kind):
    runs = Counter()
    exchange = {"name": f"{app_name}.events", "type": kind}

    def subscriber(name, failures):
        @handler(name=name)
        def work(message: Placed):
            runs[name] += 1
            if runs[name] <= failures:
                raise ValueError

        options = {"exchange": exchange}
        bus = make_bus(
            work,
            dsn=amqp_url,
            name=f"{app_name}{name}",
            options=options,
            retry={"delays": [0.01, 0.01]},
        )
        bus.setup()
        return bus

    a, b = subscriber("a", failures=3), subscriber("b", failures=0)
    make_bus(dsn=amqp_url, options={"exchange": exchange, "queues": []}).dispatch(Placed())
    drain(a), drain(b)
    assert runs == {"a": 3, "b": 1}
    a.failed.retry(all=True)
    drain(a), drain(b)
    assert runs == {"a": 4, "b": 1}


async def test_a_publish_that_reaches_no_queue_raises(make_bus, amqp_url, app_name):
    queues = {f"{app_name}.a": {"binding_keys": ["shop.placed"]}}
    bus = make_bus(dsn=amqp_url, options={"exchange": {"type": "topic"}, "queues": queues})
    same_id = [bus.adispatch(message, id="same") for message in (Shipped(), Placed(), Shipped())]
    results = await asyncio.gather(*same_id, return_exceptions=True)
    assert [isinstance(result, MessageRejected) for result in results] == [True, False, True]
    with pytest.raises(MessageRejected, match=r"routing key 'shop\.shipped'"):
        bus.dispatch(Shipped())
    bus.dispatch(Placed())
    assert bus.stats()["async"].ready == 2


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_a_full_queue_refuses_and_every_accepted_message_is_handled(
    make_bus, amqp_url, app_name, queue_type
):
    queues = {f"{app_name}.capped": {"arguments": {"x-max-length": 5}}}
    bus = make_bus(accept, dsn=amqp_url, options={"queues": queues, "queue_type": queue_type})
    accepted = 0
    for _ in range(10):
        with suppress(MessageRejected):
            accepted += bool(bus.dispatch(Placed()))
    # A quorum queue tells its publishers that it is full a moment after it is.
    assert accepted == 5 if queue_type == "classic" else 5 <= accepted < 10
    assert drain(bus).handled == accepted


def test_a_deleted_queue_is_declared_again_by_producer_and_worker(project, amqp_url):
    bus = project.configure(amqp_url)
    bus.dispatch(Job(number=0))
    project.start_worker()
    project.wait_for_runs(1)
    with channel_to(amqp_url) as channel:
        channel.queue_delete(f"{project.name}.async")

    def is_accepted():
        with suppress(MessageRejected):  # While the old queue is going, the broker may refuse.
            return bus.dispatch(Job(number=1, fail_times=1))

    wait_until(is_accepted)
    wait_until(lambda: (1, 2) in [(run["number"], run["attempt"]) for run in project.runs()])


def test_without_auto_setup_nothing_is_declared_until_setup(make_bus, amqp_url):
    bus = make_bus(accept, dsn=amqp_url, options={"auto_setup": False})
    for attempt in (
        lambda: bus.dispatch(Placed()),
        lambda: bus.dispatch(Placed(), delay=0.05),
        lambda: drain(bus),
    ):
        with pytest.raises(TransportError, match="messenger setup"):
            attempt()
    bus.setup()
    bus.dispatch(Placed(), delay=0.05)
    assert bus.consume(limit=1, time_limit=20).handled == 1


def test_many_may_declare_the_same_topology_at_once(make_bus, amqp_url):
    buses = [make_bus(dsn=amqp_url) for _ in range(8)]
    with ThreadPoolExecutor(len(buses)) as threads:
        assert list(threads.map(Bus.setup, buses)) == [[]] * len(buses)


def test_a_clashing_queue_is_a_plain_error_and_keeps_its_messages(project, amqp_url):
    project.configure(amqp_url)
    queue = f"{project.name}.async"
    with channel_to(amqp_url) as channel:
        channel.queue_declare(queue, durable=True, arguments={"x-queue-type": "classic"})
    publish(amqp_url, queue, b"{}", {"type": "job"})
    for command in (["consume"], ["setup"], ["dispatch", "job", "{}"]):
        assert "with other settings" in project.error(*command)
    assert ready(amqp_url, queue) == 1


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_what_the_broker_rejects_is_listed_and_replayed(make_bus, amqp_url, app_name, queue_type):
    bus = make_bus(accept, dsn=amqp_url, options={"queue_type": queue_type})
    bus.setup()
    publish(amqp_url, f"{app_name}.async", b"{}", {"type": "shop.placed"})
    with channel_to(amqp_url) as channel:
        channel.basic_reject(channel.basic_get(f"{app_name}.async")[0].delivery_tag, requeue=False)
    [parked] = wait_until(bus.failed.show)
    assert (parked.transport, parked.type) == ("async", "shop.placed")
    assert "rejected" in parked.error
    assert bus.failed.retry(parked.id).replayed == [parked.id]
    assert drain(bus).handled == 1


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_the_same_back_off_five_times_is_not_taken_for_a_cycle(project, amqp_url, queue_type):
    retry = {"max_retries": 5, "delay": "130ms", "multiplier": 1, "jitter": 0}
    bus = project.configure(amqp_url, {"queue_type": queue_type}, retry)
    bus.dispatch(Job(fail_times=5), delay=0.13)
    bus.consume(limit=6, time_limit=30)
    assert [run["attempt"] for run in project.runs()] == [1, 2, 3, 4, 5, 6]


def test_deleting_one_queue_neither_loses_its_delays_nor_stalls_anothers(
    make_bus, amqp_url, app_name
):
    bus = make_bus(accept, transports={"a": amqp_url, "b": amqp_url}, routing={})
    bus.setup()
    bus.dispatch_many([Placed()] * 50, transport="a", delay=2)
    with channel_to(amqp_url) as channel:
        channel.queue_delete(f"{app_name}.a")
    bus.dispatch_many([Placed()] * 5, transport="b", delay=2)
    assert bus.consume("b", limit=5, time_limit=10).handled == 5
    wait_until(lambda: bus.stats()["a"].failed == 50)
    assert "did not exist when its delay ended" in bus.failed.show()[0].error
    assert len(bus.failed.retry(all=True).replayed) == 50
    assert drain(bus, "a").handled == 50


@pytest.mark.parametrize("blocked_by", ["a full queue", "an exchange with no subscriber"])
def test_a_destination_that_refuses_stalls_no_other_delays(
    make_bus, amqp_url, app_name, blocked_by
):
    options = {
        "a full queue": {"queues": {f"{app_name}.full": {"arguments": {"x-max-length": 1}}}},
        "an exchange with no subscriber": {"exchange": {"type": "topic"}, "queues": []},
    }[blocked_by]
    transports = {"stuck": {"dsn": amqp_url, "options": options}, "async": amqp_url}
    bus = make_bus(accept, transports=transports)
    bus.setup()
    bus.dispatch_many([Placed()] * 100, transport="stuck", delay=0.1)
    bus.dispatch(Placed(), delay=0.1)
    assert bus.consume("async", limit=1, time_limit=10).handled == 1


def test_delayed_keys_that_nobody_takes_hold_up_none_that_our_queue_does(
    make_bus, amqp_url, app_name
):
    queues = {f"{app_name}.q": {"binding_keys": ["good.#", "*.fine"]}}
    bus = make_bus(accept, dsn=amqp_url, options={"exchange": {"type": "topic"}, "queues": queues})
    bus.dispatch_many([Placed()] * 100, routing_key="nobody", delay=0.1)
    for key in ("good", "good.a.b", "a.fine"):
        bus.dispatch(Placed(), routing_key=key, delay=0.1)
    assert bus.consume(limit=3, time_limit=10).handled == 3


def test_a_delay_beyond_the_ladder_goes_round_again(make_bus, amqp_url, monkeypatch):
    monkeypatch.setattr("messenger_transports.amqp.AmqpTransport.max_delay", 0.2)
    arrivals = []

    @handler
    def record(message: Placed, context: Context):
        arrivals.append((time.time(), context.attempt))

    bus = make_bus(record, dsn=amqp_url)
    bus.setup()
    started = time.time()
    bus.dispatch(Placed(), delay=1.5)
    assert drain_until_handled(bus, arrivals).released >= 1
    [(arrived, attempt)] = arrivals
    assert (arrived - started >= 1.5, attempt) == (True, 1)


def drain_until_handled(bus, arrivals):
    worker = bus.worker(time_limit=30)
    with ThreadPoolExecutor() as threads:
        summary = threads.submit(worker.run)
        wait_until(lambda: arrivals)
        worker.stop()
        return summary.result()


@pytest.mark.xdist_group("private_rabbit")
class TestOnABrokerOfOurOwn:
    def test_random_delays_use_a_fixed_set_of_queues_that_never_expire(
        self, make_bus, private_rabbit, app_name
    ):
        private_rabbit.ctl("add_vhost", app_name)
        private_rabbit.ctl("set_permissions", "-p", app_name, "guest", ".*", ".*", ".*")
        lateness = []

        class Timed(Message):
            due: float

        @handler
        async def record(message: Timed):
            lateness.append(time.time() - message.due)

        bus = make_bus(record, dsn=private_rabbit.url.replace("%2f", app_name))
        bus.setup()

        async def send_and_consume():
            consuming = asyncio.create_task(bus.aconsume(limit=1000, time_limit=60))
            delays = random.Random(1).sample(range(1, 2000), 1000)
            await asyncio.gather(
                *(
                    bus.adispatch(Timed(due=time.time() + ms / 1000), delay=ms / 1000)
                    for ms in delays
                )
            )
            await consuming

        asyncio.run(send_and_consume())
        assert (len(lateness), min(lateness) >= 0, max(lateness) < 5) == (1000, True, True)
        listing = private_rabbit.ctl("list_queues", "-p", app_name, "name", "durable", "arguments")
        queues = listing.splitlines()
        assert len(queues) == 3 + 37
        assert all("\ttrue\t" in queue and '"quorum"' in queue for queue in queues)
        assert "x-expires" not in listing
        bus.close()
        private_rabbit.ctl("delete_vhost", app_name)

    def test_queued_delayed_and_parked_messages_survive_a_broker_kill(
        self, project, private_rabbit
    ):
        bus = project.configure(private_rabbit.url, retry={"max_retries": 0})
        worker = project.start_worker()
        bus.dispatch(Job(number=100, fail_times=1))
        worker.wait_for_log("ERROR")
        for number in range(20):
            bus.dispatch(Job(number=number), delay=3)
        private_rabbit.kill()
        worker.wait_for_log("Lost")
        private_rabbit.start()
        bus.dispatch(Job(number=20))
        wait_until(
            lambda: {run["number"] for run in project.runs()} >= set(range(21)), 60, worker.log
        )
        assert "job 100 failed" in bus.failed.show()[0].error
        worker.stop()

    def test_under_a_memory_alarm_dispatch_raises_by_its_deadline(self, make_bus, private_rabbit):
        bus = make_bus(accept, dsn=private_rabbit.url, send_timeout=1)
        bus.setup()
        bus.dispatch(Placed()), bus.dispatch(Placed())
        private_rabbit.ctl("set_vm_memory_high_watermark", "0.0001")
        try:
            wait_until(lambda: "memory" in private_rabbit.ctl("eval", "rabbit_alarm:get_alarms()."))
            for send in (
                bus.dispatch,
                bus.dispatch,
                lambda *a, **k: asyncio.run(bus.adispatch(*a, **k)),
            ):
                started = time.monotonic()
                with pytest.raises(OutcomeUnknown) as raised:
                    send(Placed(), id="in-doubt")
                assert (raised.value.id, time.monotonic() - started < 3) == ("in-doubt", True)
            assert bus.consume(limit=2, time_limit=10).handled == 2
        finally:
            private_rabbit.ctl("set_vm_memory_high_watermark", "0.6")
        wait_until(lambda: "memory" not in private_rabbit.ctl("eval", "rabbit_alarm:get_alarms()."))
        assert bus.dispatch(Placed()).status == "sent"

    def test_tls_checks_the_certificate_and_the_host_name(self, make_bus, private_rabbit):
        def bus_for(host, **options):
            return make_bus(
                accept, dsn=f"amqps://{host}:{private_rabbit.tls_port}", options=options
            )

        trusting = bus_for("localhost", cacert=private_rabbit.cacert)
        for _ in range(3):
            trusting.dispatch(Placed())
        assert trusting.application.links["async"].transport.try_send(
            Packet("id", b"{}", {"type": "shop.placed"}), 5
        )
        assert drain(trusting).handled == 4
        for bus in (bus_for("localhost"), bus_for("127.0.0.1", cacert=private_rabbit.cacert)):
            with pytest.raises(TransportError, match=r"TLS .* certificate"):
                bus.dispatch(Placed())
        assert bus_for("127.0.0.1", verify=False).dispatch(Placed()).status == "sent"

    def test_a_password_is_percent_decoded_and_never_shown(self, project, private_rabbit, app_name):
        private_rabbit.ctl("add_user", app_name, "s3cr/t@é#")
        private_rabbit.ctl("set_permissions", app_name, ".*", ".*", ".*")
        server = f"127.0.0.1:{private_rabbit.port}"
        bus = project.configure(f"amqp://{app_name}:s3cr%2Ft%40%C3%A9%23@{server}//")
        assert [bus.dispatch(Job()).status for _ in range(2)] == ["sent", "sent"]
        assert "s3cr" not in project.run("debug").stdout + repr(bus.application.settings)
        for dsn, complaint in (
            (f"amqp://{app_name}:s3cr-wrong@{server}", "refused the login"),
            (f"amqp://{app_name}:s3cr%2Ft%40%C3%A9%23@{server}/elsewhere", "no vhost 'elsewhere'"),
        ):
            project.configure(dsn)
            error = project.error("consume")
            assert (complaint in error, "s3cr" in error) == (True, False)
