"""The DSN and `options` of a Redis transport, and the keys that they lead to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from urllib.parse import unquote

from pydantic import Field, model_validator

from messenger.schema import Names, StrictModel
from messenger.transport import Queues, TransportConfig, TransportOptions
from messenger.units import Seconds

TLS_SCHEMES = ("rediss", "valkeys")

# As redis-py and Celery spell them in a DSN.
_OTHER_SPELLINGS = {
    "db": "dbindex",
    "virtual_host": "dbindex",
    "ssl_ca_certs": "cacert",
    "ssl_certfile": "cert",
    "ssl_keyfile": "key",
    "ssl_cert_reqs": "verify",
}
_VERIFIES = {"none": False, "optional": True, "required": True}


class GroupOptions(StrictModel):
    binding_keys: Names = Field(default=[])


class RedisOptions(TransportOptions):
    php_only: ClassVar[Mapping[str, str]] = {
        "consumer": "Remove it: each worker makes up a name of its own",
        "claim_interval": "Remove it: `lease` says how soon a dead worker's messages come back",
        "serializer": "Remove it: both forms of entry are read. The format is set beside `dsn`",
        "auth": "Use `password`, or put the login in the DSN",
        "redis_sentinel": "Use `sentinel_master`",
        **dict.fromkeys(("host", "port"), "Put it in the DSN"),
        **dict.fromkeys(
            ("ssl", "tls"), "Write rediss://, with `cacert`, `cert`, `key` or `verify`"
        ),
        **dict.fromkeys(("lazy", "persistent_id"), "Remove it: the bus connects on first use"),
        **dict.fromkeys(
            ("timeout", "read_timeout", "retry_interval"), "Use the transport's `send_timeout`"
        ),
        **dict.fromkeys(
            ("delete_after_ack", "delete_after_reject", "stream_max_entries"),
            "Remove it: an entry is deleted once every group has acknowledged it, and no sooner",
        ),
    }

    queues: Queues[GroupOptions] | None = None  # type: ignore[assignment]
    allow_no_subscribers: bool = False
    consume: bool = True
    """With false the groups are another program's: we create them and send to them."""
    stream: str | None = None
    """A stream to publish to. Each queue is then a group on it."""
    group: str | None = None
    """Symfony's way to name the one queue."""
    dbindex: int = Field(default=0, ge=0)
    password: str | None = Field(default=None, repr=False)
    sentinel_master: str | None = None
    sentinel_password: str | None = Field(default=None, repr=False)
    cluster: bool = False
    redeliver_timeout: Seconds | None = Field(default=None, gt=0)
    """Symfony's name for `lease`."""
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    verify: bool = True

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        if (wanted := data.get("ssl_cert_reqs")) is not None:
            verifies = _VERIFIES.get(str(wanted).lower().removeprefix("cert_"), wanted)
            data = {**data, "ssl_cert_reqs": verifies}
        return {_OTHER_SPELLINGS.get(key, key): value for key, value in data.items()}


class DsnPath(NamedTuple):
    database: int
    stream: str | None
    group: str
    socket: str | None = None


def read_path(config: TransportConfig, options: RedisOptions) -> DsnPath:
    """It is a database's number, Symfony's /stream/group, or a Unix socket."""
    dsn = config.dsn
    if dsn.scheme in ("unix", "redis+socket") or (not dsn.host and dsn.path.count("/") > 1):
        if dsn.host or options.cluster or options.sentinel_master or dsn.scheme in TLS_SCHEMES:
            raise config.error(
                "a Unix socket is written redis:///run/redis.sock, with no host, TLS, Sentinel "
                "or Cluster",
                "dsn",
            )
        return DsnPath(options.dbindex, options.stream, options.group or "", unquote(dsn.path))
    first, group, *_ = [*map(unquote, config.dsn.path.split("/")[1:]), "", ""]
    return DsnPath(
        database=int(first) if first.isdecimal() else options.dbindex,
        stream=options.stream or (None if first.isdecimal() else first),
        group=group or options.group or "",
    )


class Stream(NamedTuple):
    key: str
    delayed: str
    is_shared: bool = False
    is_symfonys: bool = False

    @property
    def kind(self) -> str:
        return "symfony" if self.is_symfonys else "shared" if self.is_shared else "own"


class Layout:
    """Format version 1. All the keys of a queue hash to one slot, so that a script may use them."""

    def __init__(self, config: TransportConfig, options: RedisOptions) -> None:
        _, stream, group, _ = read_path(config, options)
        if is_symfonys := config.serializer == "symfony":
            if options.cluster:
                raise config.error(
                    "Symfony keeps a stream and its delays in different slots, so `serializer: "
                    "symfony` cannot work on a Redis Cluster. Use one server, or Sentinel"
                )
            stream, group = (
                stream or "messages",
                group or ("symfony" if options.queues is None else ""),
            )
        if options.queues is None and not group:
            config.require_app_name()
        self.queues = [group] if group else config.queue_names(options)
        if any(brace in name for name in (*self.queues, stream or "") for brace in "{}"):
            raise config.error("a stream's or queue's name cannot hold { or }", "options")
        self._tag = stream
        self.binding_keys = {q: each.binding_keys for q, each in (options.queues or {}).items()}
        self.shared = None
        if stream and is_symfonys:
            self.shared = Stream(stream, f"{stream}__queue", is_shared=True, is_symfonys=True)
        # Symfony's usual DSN ends in /messages. Shared, it would mix all the transports on it.
        elif stream and (options.stream or group or not self.queues):
            self.shared = Stream(stream, f"{{{stream}}}:delayed", is_shared=True)
        if not self.shared and any(self.binding_keys.values()):
            raise config.error("there is no `stream` to bind its queues to", "options", "queues")
        if not self.shared and not self.queues:
            raise config.error("with no queues, it needs a `stream` to publish to", "options")

    def own(self, queue: str) -> Stream:
        """Where a message goes that is for this queue alone."""
        if self._tag:
            return Stream(f"{{{self._tag}}}:{queue}", f"{{{self._tag}}}:{queue}:delayed")
        return Stream(queue, f"{{{queue}}}:delayed")

    def sources(self, queue: str) -> list[Stream]:
        """Its own first, so that a retry does not wait behind a backlog."""
        is_subscriber = queue in self.queues
        return [self.own(queue), *([self.shared] if self.shared and is_subscriber else [])]

    def destination(self, queue: str | None) -> Stream:
        return self.own(queue) if queue else self.shared or self.own(self.queues[0])
