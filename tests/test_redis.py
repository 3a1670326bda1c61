"""What is particular to Redis: groups, trimming, dead consumers, Sentinel and Cluster."""

import asyncio
from collections import Counter
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import pytest
import redis
import trustme

from messenger import Bus, ConfigurationError, Message, MessageRejected, TransportError, handler
from messenger.dsn import Dsn
from messenger.transport import TransportConfig
from messenger_transports.redis import RedisTransport
from support.backends import redis_server
from support.jobs import Job
from support.redis_cluster import redis_cluster
from support.servers import free_ports
from support.waiting import wait_until


class Placed(Message, name="placed"):
    number: int = 0


@pytest.fixture
def dsn(dsn_of):
    return dsn_of("redis")


@pytest.fixture
def client(dsn):
    with redis.Redis.from_url(dsn) as client:
        yield client


def drain(bus):
    return bus.consume(stop_when_empty=True, time_limit=60)


@pytest.fixture
def subscriber(make_bus, dsn, app_name):
    """Makes a service that reads the shared stream, and notes what it runs in `.runs`."""

    def make(name, failures=0):
        @handler(name=name)
        async def work(message: Placed):
            make.runs[name] += 1
            if make.runs[name] <= failures:
                raise ValueError

        options, retry = {"stream": f"{app_name}.events"}, {"delays": [0.01, 0.01]}
        bus = make_bus(work, dsn=dsn, name=f"{app_name}{name}", options=options, retry=retry)
        bus.setup()
        return bus

    make.runs = Counter()
    make.publisher = make_bus(dsn=dsn, options={"stream": f"{app_name}.events", "queues": []})
    return make


@pytest.mark.parametrize("delay", [None, 0.001])
def test_one_groups_retry_or_replay_reaches_no_other(subscriber, delay):
    with pytest.raises(MessageRejected, match="No group reads"):
        subscriber.publisher.dispatch(Placed(), delay=delay)
    a, b = subscriber("a", failures=3), subscriber("b")
    subscriber.publisher.dispatch(Placed(), delay=delay)
    a.consume(limit=3, time_limit=10), drain(b)
    assert subscriber.runs == {"a": 3, "b": 1}
    a.failed.retry(all=True)
    drain(a), drain(b)
    assert subscriber.runs == {"a": 4, "b": 1}


def test_a_shared_stream_is_trimmed_only_behind_its_slowest_group(subscriber, client, app_name):
    a, b, purged = subscriber("a"), subscriber("b"), subscriber("purged")
    subscriber.publisher.dispatch_many(Placed(number=n) for n in range(10_000))
    drain(a)
    assert purged.purge() == {"async": 10_000}
    assert client.xlen(f"{app_name}.events") == 10_000
    drain(b), drain(purged)
    assert (subscriber.runs, client.xlen(f"{app_name}.events")) == ({"a": 10_000, "b": 10_000}, 0)


def test_symfonys_dsn_names_a_stream_and_a_group(make_bus, dsn, client, app_name):
    server = dsn.rpartition("/")[0]
    apart = make_bus(transports=dict.fromkeys(["async", "other"], f"{server}/{app_name}"))
    apart.dispatch(Placed())
    assert [stats.ready for stats in apart.stats().values()] == [1, 0]
    make_bus(dsn=f"{server}/{app_name}/billing").dispatch(Placed())
    assert [group["name"] for group in client.xinfo_groups(app_name)] == [b"billing"]


def test_entries_deleted_or_written_by_hand_stop_nothing(project, dsn, client):
    bus, key = project.configure(dsn, {"lease": "500ms"}), f"{project.name}.async"
    bus.setup()
    bus.dispatch(Job(number=0))
    client.xreadgroup(key, "a dead worker", {key: ">"})
    client.xtrim(key, 0, approximate=False)
    client.xadd(key, {"message": "not ours"})
    bus.dispatch(Job(number=1))
    worker = project.start_worker()
    worker.wait_for_log("ERROR")
    wait_until(lambda: client.xpending(key, key)["pending"] == client.xlen(key) == 0)
    client.delete(key)
    bus.dispatch(Job(number=2))
    assert [run["number"] for run in project.wait_for_runs(2)] == [1, 2]
    assert [parked.body for parked in bus.failed.show()] == [b"message not ours"]


def test_killed_workers_entries_are_reclaimed_and_their_names_forgotten(project, dsn, client):
    bus, key = project.configure(dsn, {"lease": "1s"}), f"{project.name}.async"
    bus.dispatch_many(Job(number=n, wait_for_gate=True) for n in range(30))
    workers = [project.start_worker("--concurrency", 3) for _ in range(4)]
    wait_until(lambda: len({run["pid"] for run in project.runs()}) == 4, 60)
    for worker in workers:
        worker.process.kill()
    project.open_gate()
    project.start_worker()
    wait_until(lambda: client.xpending(key, key)["pending"] == client.xlen(key) == 0)
    assert {run["number"] for run in project.runs()} == set(range(30))
    wait_until(lambda: len(client.xinfo_consumers(key, key)) == 1)


def test_settings_that_can_lose_a_queue_are_reported(project):
    options = ("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru", "--requirepass", "p@ss")
    with redis_server(*options) as server:
        project.configure(f"redis://:p%40ss@127.0.0.1:{server.port}")
        for report in (
            project.run("setup"),
            project.run("consume", "--stop-when-empty", "--quiet"),
        ):
            assert "allkeys-lru" in report.stderr
            assert "appendfsync always" in report.stderr
        with redis.Redis(port=server.port, password="p@ss") as client:
            client.config_set("maxmemory-policy", "noeviction")
            client.config_set("appendonly", "yes")
            client.config_set("appendfsync", "always")
        assert project.run("setup").stderr == ""
        with pytest.raises(TransportError, match="refused the login"):
            project.configure(f"redis://127.0.0.1:{server.port}").dispatch(Job())


def test_a_user_who_may_not_run_info_can_still_work_and_no_password_shows(project):
    with redis_server("--requirepass", "hunter2") as server:
        with redis.Redis(port=server.port, password="hunter2") as client:
            client.execute_command(
                "ACL", "SETUSER", "app", "on", ">pw", "~*", "+@all", "-@dangerous"
            )
        bus = project.configure(f"redis://app:pw@127.0.0.1:{server.port}")
        bus.dispatch(Job())
        assert drain(bus).handled == 1
        project.configure(f"redis://hunter2@127.0.0.1:{server.port}")
        assert "hunter2" not in project.run("setup").stdout + project.run("debug").stdout


def test_tls_checks_the_certificate(make_bus, tmp_path):
    authority, [tls_port] = trustme.CA(), free_ports(1)
    authority.cert_pem.write_to_path(cacert := tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ("--tls-port", tls_port, "--tls-cert-file", pem, "--tls-key-file", pem)
    with redis_server(*tls, "--tls-auth-clients", "no"):
        trusting = make_bus(dsn=f"rediss://localhost:{tls_port}", options={"cacert": cacert})
        assert trusting.dispatch(Placed()).status == "sent"
        for query in (f"ssl_cert_reqs=required&ssl_ca_certs={cacert}", "ssl_cert_reqs=CERT_NONE"):
            assert (
                make_bus(dsn=f"rediss://localhost:{tls_port}?{query}").stats()["async"].ready == 1
            )
        for query in ("", "ssl_cert_reqs=CERT_REQUIRED"):
            with pytest.raises(TransportError, match="certificate"):
                make_bus(dsn=f"rediss://localhost:{tls_port}?{query}").stats()


def test_a_full_server_can_still_be_drained(project):
    with (
        redis_server("--maxmemory-policy", "noeviction") as server,
        redis.Redis(port=server.port) as client,
    ):
        bus = project.configure(f"redis://127.0.0.1:{server.port}", send_timeout="500ms")
        bus.setup()
        bus.dispatch_many([Job(text="x" * 10_000)] * 300)
        client.config_set("maxmemory", client.info("memory")["used_memory"] // 2)
        with pytest.raises(TransportError, match="cannot take writes"):
            bus.dispatch(Job())
        assert drain(bus).handled == 300


def survives_losing(master, project, dsn):
    bus = project.configure(dsn, {"lease": "2s"}, send_timeout="30s")
    worker = project.start_worker()
    bus.dispatch(Job(number=0, fail_times=1))
    project.wait_for_runs(2)
    bus.dispatch(Job(number=1), delay=2)
    server = master()
    with redis.Redis(port=server.port) as client:
        offset = client.info("replication")["master_repl_offset"]
        wait_until(lambda: client.info("replication").get("slave0", {}).get("offset", 0) >= offset)
    server.kill()
    bus.dispatch(Job(number=2, fail_times=9))
    wait_until(lambda: {run["number"] for run in project.runs()} == {0, 1, 2}, 60, worker.log)
    worker.wait_for_log("ERROR   failed")
    assert {parked.attempts for parked in bus.failed.show()} == {4}


def test_sentinel_fails_over(project):
    with ExitStack() as stack:
        master = stack.enter_context(redis_server("--repl-diskless-sync-delay", 0))
        stack.enter_context(redis_server("--replicaof", "127.0.0.1", master.port))
        with redis.Redis(port=master.port) as client:
            wait_until(
                lambda: client.info("replication").get("slave0", {}).get("state") == "online"
            )
        sentinel = stack.enter_context(redis_server(sentinel_of=master.port))
        hosts = f"127.0.0.1:{free_ports(1)[0]},127.0.0.1:{sentinel.port}"
        dsn = f"redis://{hosts}/1?sentinel_master=main"
        survives_losing(lambda: master, project, dsn)


def test_cluster_fails_over(project):
    with redis_cluster(replicas=1, node_timeout_ms=1000) as clients:

        def holder_of_the_queue():
            return next(n for n, c in clients.items() if c.role()[0] == b"master" and c.dbsize())

        hosts = f"127.0.0.1:{free_ports(1)[0]},127.0.0.1:{next(iter(clients)).port}"
        survives_losing(holder_of_the_queue, project, f"redis://{hosts}?cluster=true")


def test_groups_and_their_binding_keys_work_on_a_cluster(make_bus):
    with redis_cluster(replicas=0, node_timeout_ms=5000) as clients:
        dsn = f"redis://127.0.0.1:{next(iter(clients)).port}?cluster=true"
        options = {"stream": "events", "queues": {"orders": {"binding_keys": ["placed"]}}}

        @handler
        async def accept(message: Placed): ...

        with make_bus(accept, dsn=dsn, options=options) as bus:
            bus.dispatch(Placed())
            with pytest.raises(MessageRejected):
                bus.dispatch(Job())
            assert drain(bus).handled == 1


def test_several_plain_servers_are_refused():
    with pytest.raises(ConfigurationError, match="sentinel_master=NAME"):
        Bus(name="shop", transports={"t": "redis://127.0.0.1:1,127.0.0.1:2"})


def test_more_messages_than_lua_can_unpack_are_settled_at_once(make_bus, dsn, client, app_name):
    bus = make_bus(dsn=dsn)
    bus.dispatch_many([Placed()] * 9000)
    transport = RedisTransport(TransportConfig("async", Dsn.parse(dsn), app_name))

    async def settle():
        receiver = await transport.receiver(f"{app_name}.async")
        held = await receiver.receive(9000, prefetch=9000, wait=0)
        await receiver.extend(held)
        await receiver.ack(held[1:])
        await transport.close()

    asyncio.run(settle())
    assert (client.xlen(f"{app_name}.async"), bus.stats()["async"].in_flight) == (1, 1)


@pytest.mark.parametrize(
    "spelling", ["redis://{}?db=3", "unix://{}?db=3", "redis+socket://{}?virtual_host=3"]
)
def test_a_unix_socket_is_reached_however_it_is_spelled(make_bus, socket_path, app_name, spelling):
    dsn = spelling.format(socket_path)
    bus = make_bus(dsn=dsn)
    bus.dispatch(Job()), bus.dispatch_many([Job()])
    with redis.Redis(unix_socket_path=socket_path, db=3) as client:
        assert client.xlen(f"{app_name}.async") == bus.stats()["async"].ready == 2


@pytest.fixture(scope="module")
def socket_path():
    with TemporaryDirectory() as folder, redis_server("--unixsocket", f"{folder}/redis.sock"):
        yield f"{folder}/redis.sock"
