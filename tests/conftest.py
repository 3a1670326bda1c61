import signal
import sys
from contextlib import ExitStack
from functools import cache
from secrets import token_hex

import pytest
from hypothesis import settings

from messenger import Bus
from support import backends, servers
from support.project import Project
from support.rabbit import delete_topology

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # Some tests log lone surrogates, which xdist cannot send between its processes.
    report.sections = [(k, v.encode(errors="replace").decode()) for k, v in report.sections]
    return report


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    """A settings file puts its folder on the path, which later tests' children would inherit."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def private_rabbit(tmp_path_factory):
    if not servers.rabbitmq_program():
        servers.unavailable("This test needs a broker of its own: install rabbitmq-server.")
    rabbit = servers.PrivateRabbit(tmp_path_factory.mktemp("rabbitmq"))
    try:
        rabbit.start()
        yield rabbit
    finally:
        rabbit.close()


@pytest.fixture(scope="session")
def amqp_url(request):
    with servers.find_rabbitmq(lambda: request.getfixturevalue("private_rabbit")) as url:
        yield url


@pytest.fixture
def app_name():
    return f"test{token_hex(4)}"


@pytest.fixture
def sqlite_dsn(tmp_path):
    return f"sqlite:///{tmp_path}/queue.db"


@pytest.fixture(scope="session")
def server_url():
    """Finds a server of the given kind on first use, and keeps it for the session."""
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(backends.find_server(kind)))


@pytest.fixture
def dsn_of(request, server_url, app_name):
    """The DSN of a backend, for this test alone."""
    with ExitStack() as stack:

        def dsn(kind):
            if kind == "memory":
                return "in-memory://"
            if kind in ("sqlite", "amqp"):
                return request.getfixturevalue({"sqlite": "sqlite_dsn", "amqp": "amqp_url"}[kind])
            return stack.enter_context(backends.own_dsn(kind, server_url(kind), app_name))

        yield dsn


# The core's behaviour is tested on one backend of each family. The conformance suite and
# test_backends.py hold the others to the same.
@pytest.fixture(params=["sqlite", "amqp", "redis"])
def durable_dsn(request, dsn_of):
    return dsn_of(request.param)


@pytest.fixture(params=["sqlite", "amqp", "classic", "redis", "postgres"])
def short_lease(request, dsn_of):
    """Settings under which a dead worker's messages soon come back, on each way of counting."""
    if request.param in ("amqp", "classic"):
        kind = "classic" if request.param == "classic" else "quorum"
        return {"dsn": dsn_of("amqp"), "options": {"queue_type": kind, "heartbeat": 2}}
    return {"dsn": dsn_of(request.param), "options": {"lease": "1s"}}


@pytest.fixture(params=["memory", "sqlite", "amqp", "redis"])
def any_dsn(request, dsn_of):
    return dsn_of(request.param)


class BusMaker:
    """Makes buses under the test's own name, and afterwards deletes what they declared."""

    def __init__(self, app_name):
        self._app_name = app_name
        self._buses = []
        self.amqp_url = None

    def __call__(self, *handlers, dsn="in-memory://", options=None, retry=None, **settings):
        retry = retry or {"max_retries": 3, "delay": 0.01}
        transports = {"async": {"dsn": dsn, "options": options, "retry_strategy": retry}}
        defaults = {"name": self._app_name, "transports": transports, "routing": {"*": "async"}}
        self._buses.append(Bus(handlers, **defaults | settings))
        return self._buses[-1]

    def from_yaml(self, file):
        self._buses.append(Bus.from_yaml(file))
        return self._buses[-1]

    def close(self):
        declared = {}
        for bus in self._buses:
            bus.close()
            settings = bus.application.settings
            for name, transport in settings.transports.items():
                if self.amqp_url and bus.application.dsns[name].scheme == "amqp":
                    key = (transport.dsn.get_secret_value(), settings.name)
                    declared.setdefault(key, []).append((name, transport.options))
        for (dsn, name), transports in declared.items():
            delete_topology(self.amqp_url, dsn, name, transports)


@pytest.fixture
def make_bus(app_name, dsn_of, request):  # With dsn_of, so that it is cleaned up after the buses.
    maker = BusMaker(app_name)
    dsns = [name for name in ("amqp_url", "any_dsn", "durable_dsn") if name in request.fixturenames]
    urls = [url for url in map(request.getfixturevalue, dsns) if url.startswith("amqp")]
    if "short_lease" in request.fixturenames:
        urls += [url for url in [request.getfixturevalue("short_lease")["dsn"]] if "amqp:" in url]
    maker.amqp_url = urls[0] if urls else None
    yield maker
    maker.close()


@pytest.fixture
def project(tmp_path, app_name, make_bus, monkeypatch):
    monkeypatch.setenv("JOBS_FOLDER", str(tmp_path))
    project = Project(tmp_path, app_name, make_bus)
    yield project
    project.close()
