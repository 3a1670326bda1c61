import pytest

from messenger.testing import TransportConformance
from support.rabbit import delete_topology


class TestMemory(TransportConformance):
    is_shared = False

    @pytest.fixture
    def dsn(self):
        return "in-memory://"


class TestSqlite(TransportConformance):
    @pytest.fixture
    def dsn(self, sqlite_dsn):
        return sqlite_dsn


class TestRabbitQuorum(TransportConformance):
    @pytest.fixture
    def dsn(self, amqp_url):
        return amqp_url

    @pytest.fixture
    def app_name(self, app_name, dsn):
        yield app_name
        options = {"queues": [f"{app_name}.one", f"{app_name}.two"]}
        delete_topology(dsn, dsn, app_name, [("t", options)])


class TestRabbitClassic(TestRabbitQuorum):
    @pytest.fixture
    def options(self):
        return {"queue_type": "classic"}
