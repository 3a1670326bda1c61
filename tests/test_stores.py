"""Every store against the conformance suite, and what only a real server can show."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import redis

from messenger.backends import find_store
from messenger.dsn import Dsn
from messenger.errors import ConfigurationError, StoreError, StoreUnavailable
from messenger.store import Change
from messenger.testing.store_conformance import StoreConformance
from messenger.transport import TransportConfig
from support.backends import pgbouncer, redis_server, run_sql
from support.proxy import Proxy
from support.redis_cluster import redis_cluster
from support.servers import free_ports
from support.waiting import wait_until

SERVERS = ["redis", "postgres", "mysql"]
SQL = ["sqlite", "postgres", "mysql"]


class TestMemory(StoreConformance):
    is_shared = False

    @pytest.fixture
    def dsn(self):
        return "in-memory://"


class TestShared(StoreConformance):
    @pytest.fixture(params=["redis", "sqlite", "postgres", "mysql"])
    def dsn(self, request, dsn_of):
        return dsn_of(request.param)

    @pytest.fixture
    def store_app_name(self, app_name):
        return app_name


class TestRedisCluster(StoreConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def dsn():
        with redis_cluster(replicas=0) as nodes:
            yield f"redis://127.0.0.1:{next(iter(nodes)).port}?cluster=true"


@pytest.fixture(scope="module")
def pooler(server_url):
    with pgbouncer(server_url("postgres")) as url:
        yield url


class TestPostgresBehindATransactionPooler(StoreConformance):
    @pytest.fixture
    def dsn(self, pooler, dsn_of):
        return f"{pooler}?{dsn_of('postgres').partition('?')[2]}"


@pytest.fixture
def open_store(dsn_of, app_name):  # With dsn_of, so that it is closed before the clean-up.
    with ExitStack() as stack:

        def open(dsn, app_name=app_name, **options):
            config = TransportConfig("store", Dsn.parse(dsn), app_name, options)
            return stack.enter_context(closing(find_store(config)(config)))

        yield open


def query(dsn, statement):
    if not dsn.startswith("sqlite"):
        return run_sql(dsn, statement)
    with closing(sqlite3.connect(dsn.removeprefix("sqlite:///"), isolation_level=None)) as file:
        return file.execute(statement).fetchall()


def table_of(dsn, app_name):
    return f"{app_name}_store" if "table_name" in dsn else "messenger_store"


@pytest.mark.parametrize("kind", SERVERS)
class TestServers:
    def test_it_needs_a_name_and_no_error_shows_the_password(self, open_store, kind):
        dsn = f"{kind}://user:hunter2@127.0.0.1:{free_ports(1)[0]}/1"
        with pytest.raises(ConfigurationError, match="top-level `name`"):
            open_store(dsn, app_name=None)
        with pytest.raises(StoreUnavailable, match="Cannot reach") as raised:
            open_store(dsn).put("key", b"", None)
        assert "hunter2" not in str(raised.value)

    def test_a_connection_that_was_dropped_while_idle_fails_nothing(
        self, open_store, dsn_of, kind, monkeypatch
    ):
        with Proxy(dsn_of(kind)) as proxy:
            store = open_store(proxy.dsn)
            store.increment("n", 1, None)
            proxy.cut()
            assert store.increment("n", 1, None) == 2
            monkeypatch.setattr("messenger_transports.pool._TRUSTED_FOR", 0)
            proxy.swallow()
            proxy.restore()
            assert store.increment("n", 1, None) == 3

    def test_a_silent_link_fails_every_caller_in_time(self, open_store, dsn_of, kind):
        with Proxy(dsn_of(kind)) as proxy, ThreadPoolExecutor(8) as threads:
            store = open_store(proxy.dsn)
            store.put("key", b"1", None)
            proxy.swallow()
            calls = [threads.submit(store.put, "key", b"2", None) for _ in range(8)]
            deadline = time.monotonic() + 8
            errors = [call.exception(deadline - time.monotonic()) for call in calls]
            assert {type(error) for error in errors} == {StoreUnavailable}
            proxy.restore()
            assert store.get(["key"]) == [b"1"]

    def test_a_write_whose_reply_is_lost_is_not_repeated(self, open_store, dsn_of, kind):
        dsn, confirmed, failed = dsn_of(kind), [], []
        direct = open_store(dsn)
        direct.setup()

        def count_until_ten_have_failed(store):
            while len(failed) < 10 or not confirmed:
                key = f"{{s}}{len(confirmed) + len(failed)}"
                direct.put(key, b"0", None)
                try:
                    store.increment(key, 1, None)
                    confirmed.append(key)
                except StoreUnavailable:
                    failed.append(key)

        with Proxy(dsn) as proxy, ThreadPoolExecutor() as threads:
            counting = threads.submit(count_until_ten_have_failed, open_store(proxy.dsn))
            while not counting.done():
                so_far = len(confirmed)
                wait_until(lambda so_far=so_far: counting.done() or len(confirmed) > so_far)
                proxy.cut()
            counting.result()
        assert set(direct.get(confirmed)) == {b"1"}
        assert set(direct.get(failed)) <= {b"0", b"1"}


@pytest.mark.parametrize("kind", SQL)
class TestSql:
    def test_expired_rows_are_deleted_as_it_is_used(self, open_store, dsn_of, app_name, kind):
        store = open_store(dsn := dsn_of(kind))
        store.put("kept", b"1", None)
        for start in range(0, 1000, 100):
            assert store.commit([Change(f"{{s}}{start + n}", None, b"", 0) for n in range(100)])
        [(rows,)] = query(dsn, f"SELECT COUNT(*) FROM {table_of(dsn, app_name)}")
        assert (rows <= 201, store.get(["kept"])) == (True, [b"1"])

    def test_the_printed_sql_makes_a_table_that_works(self, open_store, dsn_of, kind):
        store = open_store(dsn := dsn_of(kind), auto_setup=False, queues=["a"], lease=5)
        with pytest.raises(StoreError, match="messenger setup"):
            store.get(["key"])
        for statement in store.setup_sql():
            query(dsn, statement)
        assert store.increment("key", 1, None) == 1

    def test_a_newer_table_is_left_alone(self, open_store, dsn_of, app_name, kind):
        open_store(dsn := dsn_of(kind)).setup()
        table = table_of(dsn, app_name)
        query(dsn, f"UPDATE messenger_schema SET version = 2 WHERE table_name = '{table}'")
        with pytest.raises(StoreError, match="schema version 2"):
            open_store(dsn).put("key", b"", None)


class TestRedis:
    def test_a_transports_stream_and_options_change_no_key(self, open_store, dsn_of):
        server = dsn_of("redis").rpartition("/")[0]
        open_store(server).put("key", b"1", 60)
        borrowed = open_store(f"{server}/stream/group", queues=[], auto_setup=False, lease=5)
        assert borrowed.take("key") == b"1"

    def test_a_folders_index_forgets_expired_keys_with_no_scan(self, open_store):
        with redis_server() as server, redis.Redis(port=server.port) as client:
            store = open_store(f"redis://127.0.0.1:{server.port}", app_name="shop")
            store.commit([Change("{s}/f/kept", None, b"")])
            store.commit([Change(f"{{s}}/f/{n}", None, b"", 0.01) for n in range(50)])

            def indexed():
                store.commit([Change("{s}/f/kept", b"", b"")])
                return [client.zcard(key) for key in client.keys("shop:store-*")]

            wait_until(lambda: indexed() == [1, 1])
            store.commit([Change("{s}/f/kept", b"", b"", 0.01)])
            wait_until(lambda: client.keys() == [])

    def test_sentinels_lead_to_the_master_whose_scripts_may_be_flushed(self, open_store):
        with redis_server() as master, redis_server(sentinel_of=master.port) as sentinel:
            hosts = f"127.0.0.1:{free_ports(1)[0]},127.0.0.1:{sentinel.port}"
            store = open_store(f"redis://{hosts}/2?sentinel_master=main", app_name="shop")
            store.increment("n", 1, 60)
            with redis.Redis(port=master.port, db=2) as client:
                client.script_flush()
                assert (store.increment("n", 1, 60), client.get("shop:store:v1:n")) == (2, b"2")
