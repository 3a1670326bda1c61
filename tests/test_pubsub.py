"""Services that share only a broker: on RabbitMQ's topic exchanges and on Redis's groups."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import redis

from messenger import Context, Message, MessageRejected, handler
from messenger_transports import topics
from support.project import Project
from support.rabbit import channel_to

EXAMPLE = Path(__file__).parents[1] / "examples" / "microservices"


class Placed(Message, name="shop.order.placed"):
    number: int = 0


class Cancelled(Message, name="shop.order.cancelled"):
    pass


class Shipped(Message, name="warehouse.shipped"):
    pass


def drain(bus):
    bus.consume(stop_when_empty=True, time_limit=60, concurrency=1)


@pytest.fixture(params=["amqp", "redis"])
def service(request, dsn_of, make_bus, app_name):
    """Makes a service on the shared exchange or stream. `.runs` notes what each one runs."""
    dsn, events = dsn_of(request.param), f"{app_name}.events"
    shared = {"stream": events}
    if request.param == "amqp":
        make_bus.amqp_url, shared = dsn, {"exchange": {"name": events, "type": "topic"}}

    def make(name=None, keys=(), failures=0, then=None, set_up=True, **options):
        @handler(name="note")
        async def note(message: Placed | Cancelled | Shipped, context: Context):
            make.runs[name].append(message)
            make.contexts[name].append(context)
            if len(make.runs[name]) <= failures:
                raise ValueError("not yet")
            if then:
                context.dispatch(then)

        queues = {f"{app_name}.{name}": {"binding_keys": list(keys)}} if name else []
        options |= shared | {"queues": queues}
        bus = make_bus(note, dsn=dsn, options=options, retry={"delays": [0.01]})
        if set_up:
            bus.setup()
        return bus

    make.runs, make.contexts = defaultdict(list), defaultdict(list)
    return make


only_redis = pytest.mark.parametrize("service", ["redis"], indirect=True)


def test_each_subscriber_gets_what_its_binding_keys_match(service):
    keys = {"all": [], "orders": ["shop.order.*"], "two": ["#.shipped", "shop.order.placed"]}
    subscribers = [service(name, keys[name]) for name in keys]
    shop = service()
    shop.dispatch_many([Cancelled()] * 30)
    shop.dispatch(Placed())
    shop.dispatch(Shipped())
    shop.dispatch(Placed(number=1), routing_key="archive")
    for bus in subscribers:
        drain(bus)
    assert service.runs == {
        "all": [Cancelled()] * 30 + [Placed(), Shipped(), Placed(number=1)],
        "orders": [Cancelled()] * 30 + [Placed()],
        "two": [Placed(), Shipped()],
    }


def test_a_retry_or_replay_reaches_only_the_subscriber_that_failed(service):
    billing, warehouse = service("billing", ["eu"], failures=2), service("warehouse", ["eu"])
    service().dispatch(Placed(), routing_key="eu", delay=0.01)
    billing.consume(limit=2, time_limit=30)
    assert (len(billing.failed.show()), warehouse.failed.show()) == (1, [])
    billing.failed.retry(all=True)
    drain(billing), drain(warehouse)
    assert service.runs == {"billing": [Placed()] * 3, "warehouse": [Placed()]}


def test_a_publish_that_reaches_nobody_raises_until_somebody_subscribes(service):
    shop = service()
    with pytest.raises(MessageRejected, match="allow_no_subscribers"):
        shop.dispatch(Placed())
    service("billing", ["shop.order.cancelled"])
    shop.dispatch(Cancelled())
    with pytest.raises(MessageRejected, match=r"shop\.order\.placed"):
        shop.dispatch(Placed())
    warehouse = service("warehouse", ["shop.order.placed"])
    shop.dispatch(Placed(number=1))
    drain(warehouse)
    assert service.runs == {"warehouse": [Placed(number=1)]}


def test_a_transport_may_allow_no_subscribers_and_then_holds_nothing_up(service):
    shop = service(allow_no_subscribers=True)
    shop.dispatch(Placed()), shop.dispatch(Placed())  # By the loop, then on this thread.
    billing = service("billing", ["shop.order.cancelled"])
    shop.dispatch_many([Placed()] * 100, delay=0.01)
    shop.dispatch(Cancelled(), delay=0.2)
    billing.consume(limit=1, time_limit=30)
    assert service.runs == {"billing": [Cancelled()]}


def test_correlation_and_causation_follow_a_message_across_services(service):
    warehouse = service("warehouse", ["shop.#"], failures=1, then=Shipped())
    billing = service("billing", ["warehouse.#"], failures=1, then=Cancelled())
    placed = service().dispatch(Placed())
    warehouse.consume(limit=2, time_limit=30)
    billing.consume(limit=2, time_limit=30)
    warehouse.consume(limit=1, time_limit=30)
    shipped, cancelled = service.contexts["billing"][-1], service.contexts["warehouse"][-1]
    assert (shipped.correlation_id, shipped.causation_id) == (placed.id, placed.id)
    assert (cancelled.correlation_id, cancelled.causation_id) == (placed.id, shipped.id)


def test_an_old_worker_drops_nothing_that_a_new_binding_key_brings(service):
    service("billing", ["shop.order.placed"])
    drain(service("billing", ["shop.order.placed", "warehouse.shipped"], set_up=False))
    old = service("billing", ["shop.order.placed"], set_up=False)
    drain(old)
    service().dispatch(Shipped())
    drain(old)
    assert service.runs == {"billing": [Shipped()]}


@only_redis
def test_setup_takes_a_binding_key_away_and_skipped_entries_are_trimmed(service, dsn_of, app_name):
    service("billing", ["shop.#"])
    shop = service()
    shop.dispatch_many([Placed()] * 50)
    drain(service("billing", ["warehouse.#"]))
    with pytest.raises(MessageRejected):
        shop.dispatch(Placed())
    with redis.Redis.from_url(dsn_of("redis")) as client:
        assert (client.xlen(f"{app_name}.events"), service.runs) == (0, {})


def test_binding_keys_match_as_they_do_on_rabbitmq(amqp_url, app_name):
    patterns = ["#", "*", "a", "a.*", "a.#", "#.b", "*.#", "a.#.b", "#.#", "*.*", "#.a.#", "a.*.b"]
    keys = ["a", "b", "a.b", "a.a.b", "a.b.c.b", "b.a", "a..b", "a.", r"App\Ping"]
    with channel_to(amqp_url) as channel:
        channel.exchange_declare(app_name, "topic", auto_delete=True)
        queues = {p: channel.queue_declare("", exclusive=True).method.queue for p in patterns}
        for pattern, queue in queues.items():
            channel.queue_bind(queue, app_name, pattern)
        for key in keys:
            channel.basic_publish(app_name, key, key.encode())
        for pattern, queue in queues.items():
            routed = []
            while body := channel.basic_get(queue, auto_ack=True)[2]:
                routed.append(body.decode())
            assert [key for key in keys if topics.matches([pattern], key)] == routed, pattern


def test_the_example_services_run(amqp_url, app_name, make_bus, tmp_path, monkeypatch):
    monkeypatch.setenv("MESSENGER_DSN", amqp_url)
    monkeypatch.setattr(sys, "path", list(sys.path))
    services = {}
    for name in ("shop", "warehouse", "billing"):
        project = Project(shutil.copytree(EXAMPLE / name, tmp_path / name), name, make_bus)
        project.environment["MESSENGER_DSN"] = amqp_url
        on_server = r"(?<=^name: )\w+|company\.events|\w+\.orders"
        text = re.sub(on_server, rf"{app_name}.\g<0>", project.file.read_text())
        project.file.write_text(text.replace(f"{app_name}.{name}\n", f"{app_name}\n", 1))
        make_bus.from_yaml(project.file).setup()
        services[name] = project
    script = [sys.executable, services["shop"].root / "orders.py"]
    placed = subprocess.run(script, capture_output=True, text=True, check=True, timeout=60).stdout
    correlation = placed.split()[-1]
    billing = services["billing"].start_worker()
    try:
        warehouse = services["warehouse"].run("consume", "--limit", 1, "--time-limit", 60)
        billing.wait_for_log(f"Charged 2450 cents {correlation}")
        billing.wait_for_log(f"Invoiced order 7 {correlation}")
    finally:
        services["billing"].close()
    assert f"Shipping tea, pot {correlation}" in warehouse.stdout
    assert services["warehouse"].json("stats")["events"]["ready"] == 0
