"""Finding a RabbitMQ: a URL from the environment, else a container, else a private instance."""

import os
import random
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import psutil
import pytest
import trustme

from support.waiting import wait_until

URL_VARIABLE = "MESSENGER_TEST_AMQP_URL"
PROGRAM_VARIABLE = "MESSENGER_TEST_RABBITMQ_SERVER"
CONTAINERS_VARIABLE = "MESSENGER_TEST_CONTAINERS"
IMAGE = "rabbitmq:4.2"

# Below the ports that the system gives to clients, which would take one while its server is down.
_PORTS = range(10000, 20000)
_claims = []


def unavailable(how_to_get_one):
    """A skip, which the summary lists. On CI a test that cannot run has failed."""
    if os.environ.get("CI") == "true":
        pytest.fail(how_to_get_one, pytrace=False)
    pytest.skip(how_to_get_one)


@contextmanager
def find_rabbitmq(private_instance):
    containers_only = os.environ.get(CONTAINERS_VARIABLE) == "1"
    if not containers_only and (url := os.environ.get(URL_VARIABLE)):
        yield url
    elif not os.environ.get(PROGRAM_VARIABLE) and docker_answers():
        from testcontainers.community.rabbitmq import RabbitMqContainer

        with RabbitMqContainer(IMAGE) as container:
            host, port = container.get_container_host_ip(), container.get_exposed_port(5672)
            yield f"amqp://{container.username}:{container.password}@{host}:{port}/%2f"
    elif containers_only:
        pytest.fail("No Docker engine answers.", pytrace=False)
    elif rabbitmq_program():
        yield private_instance().url
    else:
        unavailable(f"No RabbitMQ: set {URL_VARIABLE}, start Docker, or install rabbitmq-server.")


def docker_answers():
    from testcontainers.core.docker_client import DockerClient

    try:
        return DockerClient(timeout=5).client.ping()
    except Exception:
        return False


def rabbitmq_program():
    # Debian's is first, as the one on its PATH is a wrapper that switches to the system's user.
    candidates = (os.environ.get(PROGRAM_VARIABLE), "/usr/lib/rabbitmq/bin/rabbitmq-server")
    found = next(
        filter(None, map(shutil.which, filter(None, (*candidates, "rabbitmq-server")))), None
    )
    return found and Path(found)


def free_ports(count):
    """Ports that no other test process is given, even while nothing listens on them."""
    ports = []
    while len(ports) < count:
        address = ("127.0.0.1", random.SystemRandom().choice(_PORTS))
        with suppress(OSError), ExitStack() as on_failure:
            # The UDP port of the same number is the claim, and ends with this process.
            claim = on_failure.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(address)
            socket.create_server(address).close()
            _claims.append(on_failure.pop_all())
            ports.append(address[1])
    return ports


def accepts_connections(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def has_ended(process):
    """A zombie's other threads may still hold its sockets."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


class PrivateRabbit:
    """A broker of the tests' own, on loopback, which they may starve, kill and restart."""

    def __init__(self, folder, beside=None):
        """`beside` is another, with which this one may form a cluster."""
        self._program = rabbitmq_program()
        self._folder = folder
        self.port, self.tls_port, node_port, epmd_port = free_ports(4)
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2f"
        self.node = f"test{self.port}@localhost"
        self.cacert = folder / "ca.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.cacert)
        certificate = authority.issue_cert("localhost")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "plugins").write_text("[].")
        (folder / "env.conf").touch()
        # As docs/rabbitmq.md advises. Or a delay that ends during a restart may be 3 minutes late.
        (folder / "advanced.config").write_text(
            "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 5000}]}]."
        )
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}\n"
            f"ssl_options.cacertfile = {self.cacert}\n"
            f"ssl_options.certfile = {folder / 'server.pem'}\n"
            f"ssl_options.keyfile = {folder / 'server.pem'}\n"
            "ssl_options.verify = verify_none\n"
            "ssl_options.fail_if_no_peer_cert = false\n"
        )
        self._environment = {
            **os.environ,
            "PATH": f"{self._program.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "env.conf"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                # Erlang's schedulers would otherwise spin, and take the cores from the tests.
                "-kernel inet_dist_use_interface {127,0,0,1} "
                "+sbwt none +sbwtdcpu none +sbwtdio none"
            ),
        }
        self._server = self._epmd = None
        if beside:  # The home holds the cookie, and the port mapper the nodes' names.
            self._environment |= {k: beside._environment[k] for k in ("HOME", "ERL_EPMD_PORT")}
            return
        # Left to itself, Erlang would start this as a daemon that outlives the tests.
        self._epmd = self._spawn("epmd", "-address", "127.0.0.1")
        wait_until(lambda: accepts_connections(epmd_port))

    def start(self):
        self._server = self._spawn(self._program)

        def is_up():
            assert self._server.poll() is None, (self._folder / "output").read_text()
            return accepts_connections(self.port) and accepts_connections(self.tls_port)

        wait_until(is_up, timeout=90)

    def kill(self):
        if self._server and self._server.poll() is None:
            family = psutil.Process(self._server.pid).children(recursive=True)
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()
            # That was only its script. Until the broker itself has gone, some sockets stay open.
            wait_until(lambda: all(map(has_ended, family)))

    def close(self):
        self.kill()
        if self._epmd:
            self._epmd.kill()
            self._epmd.wait()

    def ctl(self, *arguments):
        command = [self._program.with_name("rabbitmqctl"), "--silent", *arguments]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _spawn(self, *command):
        with (self._folder / "output").open("ab") as output:
            return subprocess.Popen(
                command,
                env=self._environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


@contextmanager
def rabbit_cluster(folder, size):
    if not rabbitmq_program():
        unavailable("This test needs brokers of its own: install rabbitmq-server.")
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        nodes = []
        for number in range(size):
            (folder / str(number)).mkdir()
            nodes.append(PrivateRabbit(folder / str(number), beside=nodes[0] if nodes else None))
            stack.callback(nodes[-1].close)
        cookie = folder / "0" / ".erlang.cookie"  # Or the nodes would race to write it.
        cookie.write_text(token_hex())
        cookie.chmod(0o400)
        list(threads.map(PrivateRabbit.start, nodes))
        for node in nodes[1:]:
            for command in (["stop_app"], ["join_cluster", nodes[0].node], ["start_app"]):
                node.ctl(*command)
        yield nodes
