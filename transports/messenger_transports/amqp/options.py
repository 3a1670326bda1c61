"""The DSN and `options` of an AMQP transport. The option names are Symfony's."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import quote, unquote, urlencode

from pydantic import AfterValidator, BeforeValidator, Field

from messenger.schema import Names, StrictModel
from messenger.transport import Queues, TransportConfig, TransportOptions
from messenger.units import Seconds

_INTEGER_ARGUMENTS = (
    "x-consumer-timeout",
    "x-delivery-limit",
    "x-expires",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-priority",
    "x-message-ttl",
)


def _with_integers(arguments: dict[str, Any]) -> dict[str, Any]:
    """From a variable or a DSN's query they come as text, which the broker would refuse."""
    return {
        key: int(value) if key in _INTEGER_ARGUMENTS and isinstance(value, str) else value
        for key, value in arguments.items()
    }


Arguments = Annotated[dict[str, Any], AfterValidator(_with_integers)]


class Binding(StrictModel):
    binding_keys: Names = Field(default=[])
    binding_arguments: dict[str, Any] = Field(default={})


_ALWAYS_DURABLE = {"flags": "Remove it: queues and exchanges are always durable"}


class QueueOptions(Binding):
    php_only: ClassVar[Mapping[str, str]] = _ALWAYS_DURABLE

    arguments: Arguments = Field(default={})


class ExchangeOptions(StrictModel):
    php_only: ClassVar[Mapping[str, str]] = _ALWAYS_DURABLE

    name: str | None = None
    type: Literal["direct", "topic", "fanout", "headers"] = "fanout"
    default_publish_routing_key: str | None = None
    arguments: dict[str, Any] = Field(default={})
    bindings: dict[str, Binding] = Field(default={})
    """Other exchanges, which must exist, whose messages flow into this one."""


def _named(exchange: object) -> object:
    return {"name": exchange} if isinstance(exchange, str) else exchange


class AmqpOptions(TransportOptions):
    php_only: ClassVar[Mapping[str, str]] = {
        "delay": "Remove it: Messenger has delay queues of its own, which work beside Symfony's",
        "prefetch_count": "Use `messenger consume --concurrency`",
        "persistent": "Remove it: a connection lasts as long as the bus",
        "sasl_method": "Log in with a user and password in the DSN",
        **dict.fromkeys(("frame_max", "channel_max"), "Remove it: the broker's value is used"),
        **dict.fromkeys(
            ("read_timeout", "write_timeout", "rpc_timeout", "retry"),
            "Use `connect_timeout`, and the transport's `send_timeout`",
        ),
    }

    queues: Queues[QueueOptions] | None = None  # type: ignore[assignment]
    exchange: Annotated[ExchangeOptions, BeforeValidator(_named)] | None = None
    queue_type: Literal["quorum", "classic"] | None = None
    """By default quorum, or what Symfony or Celery declares where the queue is shared with it."""
    allow_no_subscribers: bool = False
    consume: bool | None = None
    """With false the queues are another program's: we declare them and send to them."""
    host: str = "localhost"
    port: int | None = Field(default=None, gt=0, lt=65536)
    vhost: str = "/"
    login: str | None = None
    user: str = "guest"
    password: str = Field(default="guest", repr=False)
    heartbeat: Seconds = Field(default=10, lt=65535)
    connect_timeout: Seconds = Field(default=5, gt=0)
    confirm_timeout: Seconds = 0
    connection_name: str | None = None
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    verify: bool = True


@dataclass(frozen=True)
class Tls:
    cacert: str | None
    cert: str | None
    key: str | None
    verify: bool

    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.cacert)
        if self.cert:
            context.load_cert_chain(self.cert, self.key)
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


@dataclass(frozen=True)
class Server:
    """Where one node of the broker is, and how to log in."""

    host: str
    port: int
    vhost: str
    user: str
    password: str = field(repr=False)
    tls: Tls | None
    heartbeat: int
    connect_timeout: float
    connection_name: str

    @classmethod
    def all_of(cls, config: TransportConfig, options: AmqpOptions) -> list[Self]:
        dsn = config.dsn
        tls = _tls(config, options)
        return [
            cls(
                host=host or options.host,
                port=port or options.port or (5671 if tls else 5672),
                vhost=split_path(config)[0] or options.vhost,
                user=dsn.user or options.login or options.user,
                password=options.password if dsn.password is None else dsn.password,
                tls=tls,
                heartbeat=round(options.heartbeat),
                connect_timeout=options.connect_timeout,
                connection_name=options.connection_name or f"{config.app_name}.{config.name}",
            )
            for host, port in ((dsn.host, dsn.port), *dsn.other_hosts)
        ]

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def url(self) -> str:
        """Holds the password."""
        user, password, vhost = (quote(s, safe="") for s in (self.user, self.password, self.vhost))
        query = urlencode({"heartbeat": self.heartbeat, "name": self.connection_name})
        scheme = "amqps" if self.tls else "amqp"
        return f"{scheme}://{user}:{password}@{self.address}/{vhost}?{query}"


def split_path(config: TransportConfig) -> tuple[str | None, str | None]:
    """The vhost and the exchange in `/vhost/exchange`. Celery's `//` names neither."""
    vhost, exchange, *rest = [*config.dsn.path.split("/")[1:], "", ""]
    if any(rest):
        raise config.error("the DSN's path is /vhost or /vhost/exchange; write a / as %2f", "dsn")
    return unquote(vhost) or None, unquote(exchange) or None


def _tls(config: TransportConfig, options: AmqpOptions) -> Tls | None:
    files: dict[str, str | None] = dict.fromkeys(("cacert", "cert", "key"))
    for name in files:
        if (given := getattr(options, name)) is None:
            continue
        if config.dsn.scheme != "amqps":
            raise config.error("amqp:// is not encrypted. Write amqps:// for TLS", "options", name)
        if not (path := config.root / given).is_file():
            raise config.error(f"there is no file {path}", "options", name)
        files[name] = str(path)
    return Tls(**files, verify=options.verify) if config.dsn.scheme == "amqps" else None
