"""Where a server, a Sentinel's master or a Cluster is, and their errors in our words."""

from contextlib import suppress
from typing import Any

import redis
from redis import exceptions as errors

from messenger.errors import TransportError, TransportUnavailable
from messenger.transport import TransportConfig
from messenger_transports.redis.options import TLS_SCHEMES, RedisOptions, read_path

Address = tuple[str, int]

CONNECT_TIMEOUT = 2.0
_SENTINEL_TIMEOUT = 1.0
_OLDEST_VERSION = (6, 2)

REDIS_ERRORS = (errors.RedisError, errors.RedisClusterException, OSError)
_PASSING = (errors.ReadOnlyError, errors.ClusterError, errors.TryAgainError)


class NoReply(TransportUnavailable):
    """The command may have run."""


class MissingGroup(TransportError):
    """The stream or its group is not there."""


class Server:
    def __init__(self, config: TransportConfig, options: RedisOptions) -> None:
        dsn = config.dsn
        if dsn.other_hosts and not (options.cluster or options.sentinel_master):
            raise config.error(
                "separate Redis servers do not share their data. For several hosts, add "
                "?sentinel_master=NAME if they are sentinels, or ?cluster=true",
                "dsn",
            )
        usual_port = 26379 if options.sentinel_master else 6379
        given = ((dsn.host or "localhost", dsn.port), *dsn.other_hosts)
        self.hosts = [(host, port or usual_port) for host, port in given]
        self.name = "Redis at " + ",".join(f"{host}:{port}" for host, port in self.hosts)
        self.database, _, _, self.socket = read_path(config, options)
        if self.socket:
            self.name = f"Redis at {self.socket}"
        self.is_cluster = options.cluster
        self.has_sentinels = bool(options.sentinel_master)
        self._options = options
        self._common: dict[str, Any] = {"protocol": 2, **_tls(config, options)}
        # Symfony writes a lone password where the user would be.
        user, password = (dsn.user, dsn.password) if dsn.password else (None, dsn.user)
        self.settings: dict[str, Any] = {
            **self._common,
            "username": user or None,
            "password": password or options.password,
            "socket_connect_timeout": CONNECT_TIMEOUT,
        }

    def connection(self, address: Address, timeout: float, **settings: Any) -> Any:
        """A blocking one, not yet open. Unlike a client, it never sends a command twice."""
        settings |= {"socket_timeout": timeout}
        settings["socket_connect_timeout"] = min(timeout, CONNECT_TIMEOUT)
        if self.socket:
            on_socket: Any = redis.UnixDomainSocketConnection
            return on_socket(path=self.socket, **settings)
        kind: Any = redis.SSLConnection if settings.pop("ssl", False) else redis.Connection
        return kind(host=address[0], port=address[1], **settings)

    def master(self) -> Address:
        """It blocks if there are sentinels to ask."""
        if not self.has_sentinels:
            return self.hosts[0]
        for address in self.hosts:
            with suppress(errors.ConnectionError, errors.TimeoutError):
                return self._ask_sentinel(address)
            self.try_last(address)
        raise errors.ConnectionError("no sentinel answers")

    def try_last(self, address: Address) -> None:
        self.hosts = sorted(self.hosts, key=lambda host: host == address)

    def remember_nodes(self, cluster: Any) -> None:
        """Any of them can lead to the rest, once those in the DSN have gone."""
        nodes = [(node.host, node.port) for node in cluster.get_nodes()]
        self.hosts = list(dict.fromkeys([*self.hosts, *nodes]))

    def check_version(self, info: bytes) -> None:
        version = parse_info(info).get("redis_version")
        if version and tuple(map(int, version.split(".")[:2])) < _OLDEST_VERSION:
            raise TransportError(f"{self.name} is version {version}. Messenger needs 6.2 or later.")

    def translate(self, error: BaseException, was_sent: bool) -> TransportError:
        text = str(error).rstrip(".") or "it did not answer in time"
        if isinstance(error, errors.AuthenticationError) or "NOAUTH" in text:
            return TransportError(f"{self.name} refused the login. Check the DSN's password.")
        if "NOGROUP" in text:
            return MissingGroup(f"{self.name} lacks the stream's group. Run `messenger setup`.")
        if isinstance(error, errors.MovedError) and not self.is_cluster:
            return TransportError(
                f"{self.name} is part of a cluster. Add ?cluster=true to the DSN."
            )
        if isinstance(error, _PASSING) or "READONLY" in text or _is_full(error):
            return TransportUnavailable(f"{self.name} cannot take writes just now: {text}.")
        if isinstance(error, errors.ResponseError):
            return TransportError(f"{self.name} refused: {text}.")
        kind = NoReply if was_sent and "connecting to" not in text else TransportUnavailable
        return kind(f"Cannot reach {self.name}: {text}. Check that it is running.")

    def _ask_sentinel(self, address: Address) -> Address:
        name, where = self._options.sentinel_master, f"{address[0]}:{address[1]}"
        login = {**self._common, "password": self._options.sentinel_password}
        sentinel = self.connection(address, _SENTINEL_TIMEOUT, **login)
        try:
            sentinel.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)
            master = sentinel.read_response()
        except errors.AuthenticationError:
            raise TransportError(f"{where} refused the `sentinel_password`.") from None
        finally:
            sentinel.disconnect()
        if not master:
            raise TransportError(f"The sentinel at {where} has no master {name!r}.")
        return master[0].decode(), int(master[1])


def may_have_moved(error: BaseException, translated: TransportError) -> bool:
    """If so, start afresh, and ask again who the master is."""
    return isinstance(translated, TransportUnavailable) and not _is_full(error)


def parse_info(text: bytes) -> dict[str, str]:
    lines = text.decode(errors="replace").splitlines()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def _is_full(error: BaseException) -> bool:
    return isinstance(error, errors.OutOfMemoryError) or "OOM " in str(error)


def _tls(config: TransportConfig, options: RedisOptions) -> dict[str, Any]:
    files = {
        "ssl_ca_certs": options.cacert,
        "ssl_certfile": options.cert,
        "ssl_keyfile": options.key,
    }
    if config.dsn.scheme not in TLS_SCHEMES:
        if any(files.values()):
            raise config.error("redis:// is not encrypted. Write rediss:// for TLS", "options")
        return {}
    return {
        "ssl": True,
        "ssl_cert_reqs": "required" if options.verify else "none",
        "ssl_check_hostname": options.verify,
        **{name: str(config.root / path) for name, path in files.items() if path},
    }
