"""The other servers: a URL from the environment, else a container, else a private instance."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pymysql
import redis

from support.servers import (
    CONTAINERS_VARIABLE,
    accepts_connections,
    docker_answers,
    free_ports,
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


@contextmanager
def running(command, port, folder, is_up=None, **options):
    with (folder / f"{port}.log").open("wb") as log:
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, stdout=log, stderr=log, **options
        )
    try:
        wait_until(
            lambda: accepts_connections(port) and (is_up is None or is_up()),
            describe=(folder / f"{port}.log").read_text,
        )
        process.port = port
        yield process
    finally:
        process.kill()
        process.wait()


def connects(connect, error):
    with suppress(error), connect():
        return True
    return False


@contextmanager
def redis_server(*options, sentinel_of=None):
    [port] = free_ports(1)
    while port > 55535 or accepts_connections(port + 10000):  # A cluster also uses this one.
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
def _private_redis():
    with redis_server("--appendonly", "yes", "--appendfsync", "always", "--save", "") as server:
        yield f"redis://127.0.0.1:{server.port}/0"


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

        with running(start, port, folder, is_up, **UNPRIVILEGED) as server:
            yield url
            server.send_signal(signal.SIGQUIT)  # Which ends its children too.
            server.wait()


@contextmanager
def _private_mysql():
    [port] = free_ports(1)
    with scratch_folder() as folder:
        common = [
            "--no-defaults",
            f"--datadir={folder}/data",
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

        with running([*start, f"--socket={folder}/socket"], port, folder, is_up):
            yield f"mysql://root@127.0.0.1:{port}/test"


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
        with running(start, port, folder):
            yield f"beanstalkd://127.0.0.1:{port}"


@contextmanager
def _private_sqs():
    [port] = free_ports(1)
    start = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with scratch_folder() as folder, running(start, port, folder):
        yield f"sqs://test:test@127.0.0.1:{port}?tls=false&region=us-east-1"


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
    "redis": _private_redis,
    "postgres": _private_postgres,
    "mysql": _private_mysql,
    "beanstalkd": _private_beanstalkd,
    "sqs": _private_sqs,
}


def find_server(kind):
    """A context manager that gives its DSN."""
    url = os.environ.get(f"MESSENGER_TEST_{kind.upper()}_URL")
    # Tubes and SQS queues are not cleaned up, so those servers are always private.
    if url and kind in _IN_CONTAINERS and os.environ.get(CONTAINERS_VARIABLE) != "1":
        return nullcontext(url)
    if kind in _IN_CONTAINERS and docker_answers():
        return _container(kind)
    return _PRIVATE[kind]()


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
        run_sql(url, f"DROP TABLE IF EXISTS {app_name}")
        with suppress(psycopg.errors.UndefinedTable, pymysql.ProgrammingError):
            run_sql(url, "DELETE FROM messenger_schema WHERE table_name = %s", [app_name])
        return
    yield url
    if kind == "redis":
        with redis.Redis.from_url(url) as client:
            for key in client.scan_iter(f"*{app_name}*"):
                client.delete(key)
