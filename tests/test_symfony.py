"""Sharing queues with the real Symfony Messenger, and reading its configuration."""

import json
import subprocess
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import redis
from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from messenger import Bus, ConfigurationError, Context, Message, MessageRejected, handler
from support import servers
from support.rabbit import channel_to, delete_topology
from support.waiting import wait_until

PEER = Path(__file__).parent / "php" / "peer.php"
PING, NOTHING = r"App\Message\Ping", r"App\Message\Nothing"
NOTE = 'é/"; \\ ☃\n'


class Ping(Message, name=PING):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)
    order_id: int
    note: str = ""
    extras: dict[str, int | list[int] | dict[str, int]] | None = None


class Nothing(Message, name=NOTHING):
    pass


class Unnamed(Message):
    pass


@cache
def has_symfony():
    check = "exit((int) !(extension_loaded('amqp') && extension_loaded('redis') && "
    check += "stream_resolve_include_path('Symfony/Component/Messenger/autoload.php')));"
    with suppress(FileNotFoundError):
        return subprocess.run(["php", "-r", check], timeout=60).returncode == 0
    return False


class Php:
    def __init__(self, dsn, options):
        self.dsn, self.options = dsn, options

    def run(self, command, *arguments):
        line = ["php", PEER, command, self.dsn, json.dumps(self.options), *map(str, arguments)]
        done = subprocess.run(line, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def send(self, name, *fields, delay_ms=0, serializer="json"):
        self.run("send", name, json.dumps(fields), delay_ms, serializer)

    def consume(self, count, failures=0):
        return list(map(json.loads, self.run("consume", count, failures).splitlines()))


@pytest.fixture(params=["amqp", "redis"])
def php(request, dsn_of, make_bus, app_name):
    """Its DSN is ours too."""
    if not has_symfony():
        servers.unavailable("This test needs PHP and Symfony Messenger: see .ci/run.")
    url = dsn_of(request.param)
    parts = urlsplit(url)
    if request.param == "redis":
        database = parts.path.strip("/") or 0
        yield Php(f"redis://{parts.netloc}/{app_name}?dbindex={database}", {"delete_after_ack": 1})
        return
    make_bus.amqp_url = url
    delays = f"{app_name}.delays"
    dsn = f"amqp://{parts.netloc}/{parts.path.strip('/') or '%2f'}/{app_name}"
    yield Php(dsn, {"delay": {"exchange_name": delays}, "confirm_timeout": 10})
    delete_topology(url, dsn, app_name, [("async", {})], "symfony")
    with channel_to(url) as channel:
        channel.exchange_delete(delays)


only_amqp = pytest.mark.parametrize("php", ["amqp"], indirect=True)
only_redis = pytest.mark.parametrize("php", ["redis"], indirect=True)


@pytest.fixture
def python(make_bus, php):
    """Makes our side, which notes each run in `.runs`."""

    def make(failures=0, **settings):
        @handler(name="note")
        async def note(message: Ping | Nothing, context: Context):
            make.runs.append((message, context.attempt))
            make.ids.add(context.id)
            if len(make.runs) <= failures:
                raise ValueError("not yet")

        return make_bus(note, dsn=php.dsn, serializer="symfony", **settings)

    make.runs, make.ids = [], set()
    return make


@pytest.mark.parametrize("first", ["php", "python"])
def test_messages_pass_both_ways_whoever_starts_first(php, python, first):
    bus = python()
    php.run("setup") if first == "php" else bus.setup()
    bus.dispatch(Ping(order_id=1, note=NOTE, extras={"a": 1}))
    bus.dispatch(Nothing())
    assert [(run["class"], run["fields"]) for run in php.consume(2)] == [
        (PING, {"orderId": 1, "note": NOTE, "extras": {"a": 1}}),
        (NOTHING, {}),
    ]
    php.send(PING, 2, NOTE)
    php.send(PING, 3, "[]", {"list": []})
    php.send(NOTHING)
    bus.consume(limit=3, time_limit=30, concurrency=1)
    assert [message for message, _ in python.runs] == [
        Ping(order_id=2, note=NOTE, extras={}),
        Ping(order_id=3, note="[]", extras={"list": []}),
        Nothing(),
    ]
    assert bus.stats()["async"].ready == 0


def test_each_side_waits_out_the_others_delay(php, python):
    bus = python()
    bus.setup()
    sent = time.time()
    bus.dispatch(Ping(order_id=1, extras={}), delay=0.7)
    [run] = php.consume(1)
    assert run["time"] >= sent + 0.7
    sent = time.time()
    php.send(PING, 2, delay_ms=700)
    bus.consume(limit=1, time_limit=30)
    assert time.time() >= sent + 0.7
    assert python.runs == [(Ping(order_id=2, extras={}), 1)]


def test_a_retry_of_phps_comes_to_us_with_its_count(php, python):
    bus = python()
    bus.dispatch(Nothing())
    assert [run["retries"] for run in php.consume(2, failures=2)] == [0, 1]
    bus.consume(limit=1, time_limit=30)
    assert python.runs == [(Nothing(), 3)]


@only_amqp
def test_a_retry_of_ours_comes_to_php_with_its_count(php, python):
    bus = python(failures=1)
    php.send(PING, 1)
    bus.consume(limit=1, time_limit=30)
    assert [run["retries"] for run in php.consume(2, failures=1)] == [1, 2]


def test_phps_message_is_parked_with_its_own_bytes_and_replayed_afresh(php, python):
    bus = python(failures=2, retry={"delays": [0.01]})
    php.send(NOTHING)
    bus.consume(limit=2, time_limit=30)
    [parked] = bus.failed.show()
    assert (parked.type, parked.body, parked.attempts) == (NOTHING, b"[]", 2)
    bus.failed.retry(all=True)
    bus.consume(limit=1, time_limit=30)
    assert [attempt for _, attempt in python.runs] == [1, 2, 1]
    assert python.ids == {parked.id}


def test_phps_native_format_is_parked_with_the_remedy(php, python):
    bus = python()
    php.send(PING, 1, serializer="native")
    bus.consume(limit=1, time_limit=30)
    [parked] = bus.failed.show()
    assert "messenger.transport.symfony_serializer" in parked.error
    assert parked.body.startswith(b"O:")


def test_a_transport_that_only_sends_leaves_phps_queue_alone(php, python):
    bus = python(options={"consume": False})
    bus.dispatch(Nothing())
    assert bus.application.links["async"].queues == ()
    assert [run["class"] for run in php.consume(1)] == [NOTHING]


@only_amqp
@pytest.mark.parametrize("kind", ["direct", "topic"])
def test_an_exchange_and_a_quorum_queue_are_declared_as_symfony_does(php, python, app_name, kind):
    queue = {"arguments": {"x-queue-type": "quorum"}}
    options = {"exchange": {"type": kind}, "queues": {f"{app_name}.work": queue}}
    php.options |= options
    bus = python(options=options)
    bus.dispatch(Nothing())
    php.send(NOTHING)
    assert len(php.consume(2)) == 2


@only_amqp
def test_a_delay_that_php_would_cut_short_is_refused(python):
    with pytest.raises(MessageRejected, match="a PHP worker would not wait"):
        python().dispatch(Nothing(), delay=200 * 86400)


@only_redis
def test_an_entry_is_read_without_phps_wrapping_too(php, python):
    php.options["serializer"] = 0
    php.send(PING, 1, NOTE)
    python().consume(limit=1, time_limit=30)
    assert python.runs == [(Ping(order_id=1, note=NOTE, extras={}), 1)]


@only_redis
def test_what_a_php_worker_holds_is_left_to_it_until_the_redeliver_timeout(
    php, python, dsn_of, app_name
):
    php.send(NOTHING)
    with redis.Redis.from_url(dsn_of("redis")) as client:
        client.xreadgroup("symfony", "consumer", {app_name: ">"})
        wait_until(lambda: client.xpending_range(app_name, "symfony", "-", "+", 1, idle=300))
    python(options={"lease": 0.2}).consume(stop_when_empty=True, time_limit=1)
    assert python.runs == []
    python(options={"redeliver_timeout": 0.2}).consume(limit=1, time_limit=30)
    assert python.runs == [(Nothing(), 1)]


def test_a_message_with_no_php_name_is_refused_before_php_can_destroy_it(make_bus):
    with pytest.raises(MessageRejected, match=r"PHP has no class test_symfony\.Unnamed"):
        make_bus(serializer="symfony").dispatch(Unnamed())


FILE = r"""name: shop
messages: [test_symfony]
framework:
    messenger:
        serializer:
            default_serializer: messenger.transport.symfony_serializer
            symfony_serializer: {format: json, context: {}}
        buses:
            messenger.bus.default:
                middleware: [validation]
        transports:
            async: amqp://guest:guest@localhost:5672/%2f/messages
            bare: amqp://localhost
            stream: {dsn: 'redis://localhost:6379/messages', options: {dbindex: 0}}
            own: {dsn: 'amqp://localhost', serializer: messenger.transport.native_php_serializer}
        routing:
            'App\Message\Ping': async
            App\Message\*: stream
"""


def load(tmp_path, text):
    (tmp_path / "messenger.yaml").write_text(text)
    return Bus.from_yaml(tmp_path / "messenger.yaml").application


def test_a_real_file_has_symfonys_default_names_and_routes_by_php_class(tmp_path):
    application = load(tmp_path, FILE)
    queues = [link.queues for link in application.links.values()]
    assert queues == [("messages",), ("messages",), ("symfony",), ("shop.own",)]
    routes = map(application.code.routing.transports_for, (Ping, Nothing))
    assert list(routes) == [("async",), ("stream",)]


@pytest.mark.parametrize(
    ("old", "new", "line", "advice"),
    [
        ("context: {}", "context: {groups: [a]}", 5, "pydantic aliases"),
        ("format: json", "format: xml", 7, "should be 'json'"),
        ("messenger.transport.symfony_serializer", r"App\Serializer", 5, "is a PHP class"),
        ("messenger.transport.symfony_serializer", "symphony", 5, "Did you mean 'symfony'"),
        ("[validation]", "[doctrine_transaction]", 10, "transaction.atomic"),
        ("[validation]", r"[App\Audit]", 10, "async def middleware"),
        ("/messages\n", "/messages?read_timeout=3\n", 12, "`send_timeout`"),
        ("/messages\n", "/messages?delay[exchange_name]=d\n", 12, "delay queues of its own"),
        ("bare: amqp://localhost", "bare: doctrine://default", 13, "database's own DSN"),
        ("dbindex: 0", "consumer: one", 14, "a name of its own"),
        ("dbindex: 0", "cluster: true", 14, "different slots"),
        ("options: {dbindex: 0}", r"retry_strategy: {service: App\Retry}", 14, "is a PHP class"),
        (r"Message\Ping", r"Message\Other", 17, r'class Other(Message, name=r"App\Message\Other")'),
        (r"App\Message\*", r"App\Event\*", 18, "no message's name starts with App\\Event\\"),
        ("    messenger:\n", "    rate_limiter: {}\n    messenger:\n", 4, "`rate_limits`"),
    ],
)
def test_what_only_php_has_is_refused_with_what_to_use_instead(tmp_path, old, new, line, advice):
    with pytest.raises(ConfigurationError, match=f"line {line}: ") as refused:
        load(tmp_path, FILE.replace(old, new))
    assert advice in str(refused.value)


def test_a_php_name_that_python_has_unescaped_is_refused():
    with pytest.raises(ValueError, match="raw string"):

        class Note(Message, name="App\note"):
            pass
