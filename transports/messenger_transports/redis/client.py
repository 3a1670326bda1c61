"""Reaching a server, a Sentinel's master or a Cluster, and their errors in our words."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import redis.asyncio as aioredis
from redis import exceptions as errors
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from messenger.errors import TransportError, TransportUnavailable
from messenger.transport import TransportConfig
from messenger_transports.redis import scripts
from messenger_transports.redis.options import RedisOptions, Stream

_OLDEST_VERSION = (6, 2)
_TIMEOUT = 10.0
_CONNECT_TIMEOUT = 2.0

_REDIS_ERRORS = (errors.RedisError, errors.RedisClusterException, OSError)
_PASSING = (
    errors.ReadOnlyError,
    errors.ClusterError,
    errors.TryAgainError,
)


class NoReply(TransportUnavailable):
    """The command may have run."""


class MissingGroup(TransportError):
    """The stream or its group is not there."""


class Client:
    def __init__(self, config: TransportConfig, options: RedisOptions, database: int) -> None:
        dsn = config.dsn
        self._options = options
        self._database = database
        first = (dsn.host or "localhost", dsn.port or (26379 if options.sentinel_master else 6379))
        self._hosts = [first, *(_host_and_port(config, host) for host in options.hosts)]
        self.name = f"Redis at {first[0]}:{first[1]}"
        # Symfony writes a lone password where the user would be.
        user, password = (dsn.user, dsn.password) if dsn.password else (None, dsn.user)
        self._login = {"username": user or None, "password": password or options.password}
        self._common: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": _TIMEOUT,
            "socket_connect_timeout": _CONNECT_TIMEOUT,
            **_tls(config, options),
        }
        self._redis: Any = None
        self._connecting = asyncio.Lock()

    @asynccontextmanager
    async def use(self, stream: Stream, timeout: float = _TIMEOUT) -> AsyncIterator[Any]:
        connected = None
        try:
            async with asyncio.timeout(timeout):
                connected = self._redis or await self._connect(stream)
                yield connected
        except _REDIS_ERRORS as error:
            translated = self._translate(error, was_sent=connected is not None)
            may_have_moved = isinstance(translated, TransportUnavailable) and not _is_full(error)
            if may_have_moved and connected is self._redis:
                await self.close()  # A new client asks again who the master is.
            raise translated from None

    async def run(self, script: str, stream: Stream, *args: Any, timeout: float = _TIMEOUT) -> Any:
        # EVAL and not EVALSHA: the scripts are short, and a failover empties the script cache.
        async with self.use(stream, timeout) as connected:
            return await connected.eval(script, 2, stream.key, stream.delayed, *args)

    async def info(self, stream: Stream) -> dict[str, str]:
        return _parse_info(await self.run(scripts.INFO, stream))

    async def close(self) -> None:
        connected, self._redis = self._redis, None
        if connected is not None:
            with suppress(*_REDIS_ERRORS):
                await connected.aclose()

    def _translate(self, error: BaseException, was_sent: bool) -> TransportError:
        text = str(error).rstrip(".") or "it did not answer in time"
        if isinstance(error, errors.AuthenticationError) or "NOAUTH" in text:
            return TransportError(f"{self.name} refused the login. Check the DSN's password.")
        if "NOGROUP" in text:
            return MissingGroup(f"{self.name} lacks the stream's group. Run `messenger setup`.")
        if isinstance(error, errors.MovedError) and not self._options.cluster:
            return TransportError(
                f"{self.name} is part of a cluster. Add ?cluster=true to the DSN."
            )
        if isinstance(error, _PASSING) or "READONLY" in text or _is_full(error):
            return TransportUnavailable(f"{self.name} cannot take writes just now: {text}.")
        if isinstance(error, errors.ResponseError):
            return TransportError(f"{self.name} refused: {text}.")
        kind = NoReply if was_sent and "connecting to" not in text else TransportUnavailable
        return kind(f"Cannot reach {self.name}: {text}. Check that it is running.")

    async def _connect(self, stream: Stream) -> Any:
        async with self._connecting:
            if self._redis is None:
                connected = await self._build()
                try:
                    info = _parse_info(await connected.eval(scripts.INFO, 1, stream.key))
                    self._check_version(info.get("redis_version"))
                    if self._options.cluster:
                        nodes = [(node.host, node.port) for node in connected.get_nodes()]
                        self._hosts = list(dict.fromkeys([*self._hosts, *nodes]))
                except BaseException:
                    await connected.aclose()
                    raise
                self._redis = connected
            return self._redis

    async def _build(self) -> Any:
        # The client would resend a command whose reply was lost, and we would not know.
        settings = {**self._common, **self._login, "max_connections": 1000}
        settings["retry"] = Retry(NoBackoff(), 0)
        if self._options.cluster:
            nodes = [ClusterNode(host, port) for host, port in self._hosts]
            return aioredis.RedisCluster(
                startup_nodes=nodes, require_full_coverage=False, **settings
            )
        master = self._options.sentinel_master
        host, port = await self._ask_sentinels(master) if master else self._hosts[0]
        return aioredis.Redis(host=host, port=port, db=self._database, **settings)

    async def _ask_sentinels(self, master: str) -> tuple[str, int]:
        settings = {**self._common, "password": self._options.sentinel_password}
        for host, port in self._hosts:
            try:
                retry = Retry(NoBackoff(), 0)
                async with aioredis.Redis(
                    host=host, port=port, retry=retry, **settings
                ) as sentinel:
                    ask: Any = sentinel.execute_command
                    address = await ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", master)
            except errors.AuthenticationError:
                raise TransportError(f"{host}:{port} refused the `sentinel_password`.") from None
            except (errors.ConnectionError, errors.TimeoutError):
                continue
            if not address:
                raise TransportError(f"The sentinel at {host}:{port} has no master {master!r}.")
            return address[0].decode(), int(address[1])
        raise errors.ConnectionError("no sentinel answers")

    def _check_version(self, version: str | None) -> None:
        if version and tuple(map(int, version.split(".")[:2])) < _OLDEST_VERSION:
            raise TransportError(f"{self.name} is version {version}. Messenger needs 6.2 or later.")


def _is_full(error: BaseException) -> bool:
    return isinstance(error, errors.OutOfMemoryError) or "OOM " in str(error)


def _parse_info(text: bytes) -> dict[str, str]:
    lines = text.decode(errors="replace").splitlines()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def _host_and_port(config: TransportConfig, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal():
        raise config.error(f"write {text!r} as host:port", "options", "hosts")
    return host.strip("[]"), int(port)


def _tls(config: TransportConfig, options: RedisOptions) -> dict[str, Any]:
    files = {
        "ssl_ca_certs": options.cacert,
        "ssl_certfile": options.cert,
        "ssl_keyfile": options.key,
    }
    if config.dsn.scheme not in ("rediss", "valkeys"):
        if any(files.values()):
            raise config.error("redis:// is not encrypted. Write rediss:// for TLS", "options")
        return {}
    return {
        "ssl": True,
        "ssl_cert_reqs": "required" if options.verify else "none",
        "ssl_check_hostname": options.verify,
        **{name: str(config.root / path) for name, path in files.items() if path},
    }
