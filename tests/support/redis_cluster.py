import subprocess
from contextlib import ExitStack, contextmanager

import redis

from support.backends import program, redis_server
from support.waiting import wait_until

_OPTIONS = (
    *("--cluster-enabled", "yes"),
    *("--repl-diskless-sync-delay", 0),
    *("--repl-ping-replica-period", 1),
)


@contextmanager
def redis_cluster(replicas, node_timeout_ms=15_000):
    """Three masters of the tests' own. It gives a client for each node's process."""
    options = (*_OPTIONS, "--cluster-node-timeout", node_timeout_ms)
    with ExitStack() as stack:
        nodes = [stack.enter_context(redis_server(*options)) for _ in range(3 + 3 * replicas)]
        clients = {node: stack.enter_context(redis.Redis(port=node.port)) for node in nodes}
        create = ["--cluster", "create", *(f"127.0.0.1:{node.port}" for node in nodes)]
        create += ["--cluster-replicas", str(replicas), "--cluster-yes"]
        subprocess.run([program("redis-cli"), *create], check=True, capture_output=True)
        wait_until(
            lambda: all(c.cluster("info")["cluster_state"] == "ok" for c in clients.values())
        )
        yield clients
