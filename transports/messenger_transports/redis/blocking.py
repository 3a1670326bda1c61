"""Commands from the caller's own thread, whichever that is."""

import threading
from contextlib import suppress
from functools import cache
from hashlib import sha1
from time import monotonic
from typing import Any

import redis
from redis import exceptions as errors
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.retry import Retry

from messenger_transports.pool import PING_TIMEOUT, IdleConnections
from messenger_transports.redis import scripts
from messenger_transports.redis.server import REDIS_ERRORS, Server, may_have_moved

# After a timeout the cluster client asks the nodes about one another, which may take as long again.
_CLUSTER_TIMEOUT = 2.0


class UnknownScript(Exception):
    """A restart or a failover has emptied the server's cache of scripts. Nothing was run."""


class BlockingClient:
    """Replies are raw. It raises `NoReply` where a command may have run, and never resends one."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: IdleConnections[Any] = IdleConnections(_is_alive, lambda c: c.disconnect())
        self._cluster: Any = None
        self._joining = threading.Lock()

    def call(self, timeout: float, *command: Any) -> Any:
        deadline = monotonic() + timeout
        was_sent = False
        try:
            if self._server.is_cluster:
                cluster = self._cluster or self._join_cluster(timeout)
                was_sent = True
                return cluster.execute_command(*command)
            connection = self._idle.take() or self._connect(deadline)
            was_sent = True
            return self._call_and_keep(connection, command, deadline)
        except errors.NoScriptError:
            raise UnknownScript from None
        except REDIS_ERRORS as error:
            translated = self._server.translate(error, was_sent)
            if may_have_moved(error, translated):
                self.close()
            raise translated from None

    def run(self, timeout: float, script: str, key_count: int, *arguments: Any) -> Any:
        deadline = monotonic() + timeout
        try:
            return self.call(timeout, "EVALSHA", _digest(script), key_count, *arguments)
        except UnknownScript:
            return self.call(deadline - monotonic(), "EVAL", script, key_count, *arguments)

    def close(self) -> None:
        self._idle.clear()
        cluster, self._cluster = self._cluster, None
        if cluster is not None:
            with suppress(*REDIS_ERRORS):
                cluster.close()

    def _call_and_keep(self, connection: Any, command: tuple[Any, ...], deadline: float) -> Any:
        try:
            reply = _exchange(connection, command, deadline)
        except errors.ResponseError:
            self._idle.keep(connection)
            raise
        except BaseException:
            connection.disconnect()
            raise
        self._idle.keep(connection)
        return reply

    def _connect(self, deadline: float) -> Any:
        server = self._server
        address = server.master()
        timeout = max(deadline - monotonic(), 0.1)
        connection = server.connection(address, timeout, db=server.database, **server.settings)
        try:
            server.check_version(_exchange(connection, ("EVAL", scripts.INFO, 0), deadline))
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def _join_cluster(self, timeout: float) -> Any:
        if not self._joining.acquire(timeout=max(timeout - _CLUSTER_TIMEOUT, 0)):
            raise errors.TimeoutError
        try:
            if self._cluster is None:
                node: Any = ClusterNode
                cluster: Any = redis.RedisCluster(
                    startup_nodes=[node(*address) for address in self._server.hosts],
                    require_full_coverage=False,
                    retry=Retry(NoBackoff(), 0),
                    socket_timeout=_CLUSTER_TIMEOUT,
                    max_connections=1000,
                    **self._server.settings,
                )
                self._server.remember_nodes(cluster)
                self._cluster = cluster
            return self._cluster
        finally:
            self._joining.release()


def _exchange(connection: Any, command: tuple[Any, ...], deadline: float) -> Any:
    connection.send_command(*command)
    if not connection.can_read(max(deadline - monotonic(), 0.001)):
        raise errors.TimeoutError
    return connection.read_response()


def _is_alive(connection: Any, must_ping: bool) -> bool:
    with suppress(*REDIS_ERRORS):
        if must_ping:
            return bool(_exchange(connection, ("PING",), monotonic() + PING_TIMEOUT))
        return not connection.can_read()
    return False


@cache
def _digest(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()
