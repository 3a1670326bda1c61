"""The other servers: a URL from the environment, else a container, else a private instance."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg
import pymysql
import redis

from support.servers import (
    CONTAINERS_VARIABLE,
    PrivateRabbit,
    accepts_connections,
    docker_answers,
    free_ports,
    has_ended,
    rabbitmq_program,
    unavailable,
)
from support.waiting import wait_until

# PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED = {"user": "nobody"} if os.geteuid() == 0 else {}


def program(name):
    folders = [
        os.environ["PATH"],
        "/usr/sbin",
        *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
    ]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return found or unavailable(f"This test needs a server of its own: install {name}.")


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


class PrivateServer:
    """A server of the tests' own, which they may kill and start again on the same data."""

    def __init__(self, command, port, folder, is_up=None, **options):
        self.port = port
        self.url = self.process = None
        self._command = list(map(str, command))
        self._log = folder / f"{port}.log"
        self._is_up = is_up or (lambda: True)
        self._options = {"cwd": folder, **options}

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)
        wait_until(
            lambda: accepts_connections(self.port) and self._is_up(), 60, self._log.read_text
        )

    def kill(self):
        if self.process is None or self.process.poll() is not None:
            return
        self.process.send_signal(signal.SIGSTOP)  # So that it starts no more children.
        children = psutil.Process(self.process.pid).children(recursive=True)
        for process in (*children, self.process):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        wait_until(lambda: all(map(has_ended, children)))

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()


@contextmanager
def running(command, port, folder, is_up=None, **options):
    with PrivateServer(command, port, folder, is_up, **options) as server:
        server.process.port = port
        yield server.process


def connects(connect, error):
    with suppress(error), connect():
        return True
    return False


@contextmanager
def redis_server(*options, sentinel_of=None):
    [port] = free_ports(1)
    while accepts_connections(port + 10000):  # A cluster also uses this one.
        [port] = free_ports(1)
    with scratch_folder() as folder:
        start = [program("redis-server")]
        if sentinel_of:
            (folder / "sentinel.conf").write_text(
                f"sentinel monitor main 127.0.0.1 {sentinel_of} 1\n"
                "sentinel down-after-milliseconds main 500\nsentinel failover-timeout main 3000\n"
            )
            start += [folder / "sentinel.conf", "--sentinel"]
        with running(
            [*start, "--port", port, "--bind", "127.0.0.1", *options], port, folder
        ) as server:
            yield server


@contextmanager
def _private_rabbit():
    if not rabbitmq_program():
        unavailable("This test needs a broker of its own: install rabbitmq-server.")
    with scratch_folder() as folder, closing(PrivateRabbit(folder)) as rabbit:
        rabbit.start()
        yield rabbit


@contextmanager
def _private_redis():
    [port] = free_ports(1)
    start = [program("redis-server"), "--port", port, "--bind", "127.0.0.1", "--save", ""]
    start += ["--appendonly", "yes", "--appendfsync", "always"]

    def is_up():  # It listens while it is still loading.
        with (
            suppress(redis.RedisError),
            redis.Redis.from_url(f"redis://127.0.0.1:{port}") as client,
        ):
            return client.ping()

    with scratch_folder() as folder, PrivateServer(start, port, folder, is_up) as server:
        server.url = f"redis://127.0.0.1:{port}/0"
        yield server


@contextmanager
def _private_postgres():
    [port] = free_ports(1)
    url = f"postgresql://test@127.0.0.1:{port}/postgres"
    with scratch_folder() as folder:
        initialise = [
            program("initdb"),
            "-D",
            "data",
            "-U",
            "test",
            "-A",
            "trust",
            "-N",
            "-E",
            "UTF8",
        ]
        subprocess.run(initialise, cwd=folder, check=True, capture_output=True, **UNPRIVILEGED)
        start = [program("postgres"), "-D", "data", "-p", port, "-h", "127.0.0.1", "-k", folder]

        def is_up():
            return connects(lambda: psycopg.connect(url), psycopg.Error)

        with PrivateServer(start, port, folder, is_up, **UNPRIVILEGED) as server:
            server.url = url
            yield server
            server.process.send_signal(signal.SIGQUIT)  # Which frees its shared memory.
            server.process.wait()


@contextmanager
def _private_mysql():
    [port] = free_ports(1)
    with scratch_folder() as folder:
        common = [
            "--no-defaults",
            f"--datadir={folder}/data",
            f"--tmpdir={folder}",  # A server that starts deletes any other's temporary tables.
            *(["--user=root"] * bool(UNPRIVILEGED)),
        ]
        initialise = [
            program("mariadb-install-db"),
            *common,
            "--auth-root-authentication-method=normal",
        ]
        subprocess.run(initialise, check=True, capture_output=True)
        start = [program("mariadbd"), *common, f"--port={port}", "--bind-address=127.0.0.1"]

        def is_up():
            return connects(
                lambda: pymysql.connect(host="127.0.0.1", port=port, user="root"), pymysql.Error
            )

        with PrivateServer([*start, f"--socket={folder}/socket"], port, folder, is_up) as server:
            server.url = f"mysql://root@127.0.0.1:{port}/test"
            yield server


@contextmanager
def _private_beanstalkd():
    [port] = free_ports(1)
    with scratch_folder() as folder:
        start = [
            program("beanstalkd"),
            "-l",
            "127.0.0.1",
            "-p",
            port,
            "-b",
            folder,
            "-z",
            1_000_000,
        ]
        with PrivateServer(start, port, folder) as server:
            server.url = f"beanstalkd://127.0.0.1:{port}"
            yield server


@contextmanager
def _private_sqs():
    [port] = free_ports(1)
    start = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with scratch_folder() as folder, PrivateServer(start, port, folder) as server:
        server.url = f"sqs://test:test@127.0.0.1:{port}?tls=false&region=us-east-1"
        yield server


@contextmanager
def pgbouncer(postgres_url):
    [port] = free_ports(1)
    to = urlsplit(postgres_url)
    login = f"user={to.username or 'postgres'}" + (
        f" password={to.password}" if to.password else ""
    )
    with scratch_folder() as folder:
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\npooled = host={to.hostname} port={to.port or 5432} "
            f"dbname={to.path[1:]} {login}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        )
        with running([program("pgbouncer"), "pgbouncer.ini"], port, folder, **UNPRIVILEGED):
            yield f"postgresql://anyone@127.0.0.1:{port}/pooled"


@contextmanager
def _container(kind):
    from testcontainers.community.mysql import MySqlContainer
    from testcontainers.community.postgres import PostgresContainer
    from testcontainers.community.redis import RedisContainer

    make, port, url = {
        "redis": (lambda: RedisContainer("redis:7.4"), 6379, "redis://{}/0"),
        "postgres": (
            lambda: PostgresContainer("postgres:17"),
            5432,
            "postgresql://test:test@{}/test",
        ),
        "mysql": (lambda: MySqlContainer("mysql:8.4"), 3306, "mysql://test:test@{}/test"),
    }[kind]
    with make() as container:
        yield url.format(f"{container.get_container_host_ip()}:{container.get_exposed_port(port)}")


_IN_CONTAINERS = ("redis", "postgres", "mysql")
_PRIVATE = {
    "amqp": _private_rabbit,
    "redis": _private_redis,
    "postgres": _private_postgres,
    "mysql": _private_mysql,
    "beanstalkd": _private_beanstalkd,
    "sqs": _private_sqs,
}


def private_server(kind):
    """A context manager that gives a running server, with `url`, `kill()` and `start()`."""
    return _PRIVATE[kind]()


@contextmanager
def _private_url(kind):
    with private_server(kind) as server:
        yield server.url


def find_server(kind):
    """A context manager that gives its DSN."""
    url = os.environ.get(f"MESSENGER_TEST_{kind.upper()}_URL")
    # Tubes and SQS queues are not cleaned up, so those servers are always private.
    if url and kind in _IN_CONTAINERS and os.environ.get(CONTAINERS_VARIABLE) != "1":
        return nullcontext(url)
    if kind in _IN_CONTAINERS and docker_answers():
        return _container(kind)
    return _private_url(kind)


def run_sql(dsn, statement, parameters=None):
    url = urlsplit(dsn)
    if url.scheme == "mysql":
        login = {"user": url.username, "password": url.password or "", "database": url.path[1:]}
        connection = pymysql.connect(
            host=url.hostname, port=url.port or 3306, autocommit=True, **login
        )
    else:
        connection = psycopg.connect(dsn.partition("?")[0], autocommit=True)
    with connection, connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return list(cursor.fetchall()) if cursor.description else None


@contextmanager
def own_dsn(kind, url, app_name):
    """The server's DSN for one test, whose data goes when the test ends."""
    if kind in ("postgres", "mysql"):
        yield f"{url}?table_name={app_name}"
        tables = [app_name, f"{app_name}_store"]
        run_sql(url, f"DROP TABLE IF EXISTS {', '.join(tables)}")
        with suppress(psycopg.errors.UndefinedTable, pymysql.ProgrammingError):
            run_sql(url, "DELETE FROM messenger_schema WHERE table_name IN (%s, %s)", tables)
        return
    yield url
    if kind == "redis":
        with redis.Redis.from_url(url) as client:
            for key in client.scan_iter(f"*{app_name}*", count=10_000):
                client.delete(key)
