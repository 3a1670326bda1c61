import tomllib
from itertools import product
from pathlib import Path

import pytest

from messenger.testing import TransportConformance
from support.backends import pgbouncer
from support.rabbit import channel_to, delete_topology


class TestMemory(TransportConformance):
    is_shared = False

    @pytest.fixture
    def dsn(self):
        return "in-memory://"


class TestSqlite(TransportConformance):
    @pytest.fixture
    def dsn(self, sqlite_dsn):
        return sqlite_dsn


class TestRedis(TransportConformance):
    @pytest.fixture
    def dsn(self, dsn_of):
        return dsn_of("redis")


class TestPostgres(TransportConformance):
    @pytest.fixture
    def dsn(self, dsn_of):
        return dsn_of("postgres")


@pytest.fixture(scope="module")
def pooler(server_url):
    with pgbouncer(server_url("postgres")) as url:
        yield url


class TestPostgresBehindATransactionPooler(TransportConformance):
    @pytest.fixture
    def dsn(self, pooler, dsn_of):
        return f"{pooler}?{dsn_of('postgres').partition('?')[2]}"


class TestMysql(TransportConformance):
    @pytest.fixture
    def dsn(self, dsn_of):
        return dsn_of("mysql")


class TestBeanstalkd(TransportConformance):
    ends_leases = False  # 1.12 drops a job's timer as soon as another connection speaks.

    @pytest.fixture
    def dsn(self, dsn_of):
        return dsn_of("beanstalkd")


class TestSqs(TransportConformance):
    keeps_order = False
    crowd = 60

    @pytest.fixture
    def dsn(self, dsn_of):
        return dsn_of("sqs")


class TestAThirdPartysTransport(TransportConformance):
    @pytest.fixture
    def dsn(self, tmp_path, monkeypatch):
        """The example, as pip would leave it: importable, with its entry points beside it."""
        example = Path(__file__).parents[1] / "examples/folder_transport"
        project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
        [(group, entry_points)] = project["entry-points"].items()
        lines = [f"[{group}]", *(f"{name} = {path}" for name, path in entry_points.items())]
        (tmp_path / "folder_transport-0.dist-info").mkdir()
        (tmp_path / "folder_transport-0.dist-info/entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(example)
        monkeypatch.syspath_prepend(tmp_path)
        return f"folder://{tmp_path}/queues"


class TestRabbitQuorum(TransportConformance):
    @pytest.fixture
    def dsn(self, amqp_url):
        return amqp_url

    @pytest.fixture
    def app_name(self, app_name, dsn):
        yield app_name
        options = {"queues": [f"{app_name}.one", f"{app_name}.two"]}
        delete_topology(dsn, dsn, app_name, [("t", options)])


class TestRabbitThroughKombu(TransportConformance):
    @pytest.fixture
    def dsn(self, amqp_url):
        return f"kombu+{amqp_url}"

    @pytest.fixture
    def app_name(self, app_name, amqp_url):
        yield app_name
        with channel_to(amqp_url) as channel:
            for queue, suffix in product(("one", "two"), ("", ".dlq", ".suspects", ".delayed")):
                channel.queue_delete(f"{app_name}.{queue}{suffix}")


class TestRabbitClassic(TestRabbitQuorum):
    @pytest.fixture
    def options(self):
        return {"queue_type": "classic"}
