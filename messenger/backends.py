"""From a DSN's scheme to the backend that serves it, imported only when it is used."""

from collections.abc import Callable
from importlib import import_module
from typing import cast
lazy from importlib.metadata import entry_points

from messenger.errors import ConfigurationError, suggest
from messenger.store import Store
from messenger.transport import Transport, TransportConfig
lazy from messenger.serializers.lookup import find_serializer
lazy from messenger.serializers.translation import Translation
lazy from messenger.serializers.transport import translated

DEFERRED_SCHEME = "deferred"
INLINE_SCHEMES = ("sync", DEFERRED_SCHEME)
ENTRY_POINT_GROUP = "messenger.transports"

_REDIS_SCHEMES = "redis rediss valkey valkeys redis+socket unix"

# Listed here, not as entry points, because scanning those takes tens of milliseconds.
_BUILT_IN = {
    scheme: (f"messenger_transports.{module}", name, extra)
    for schemes, module, name, extra in (
        ("amqp amqps", "amqp", "AmqpTransport", None),
        (_REDIS_SCHEMES, "redis", "RedisTransport", None),
        ("sqlite", "sql.sqlite", "SqliteTransport", None),
        ("postgresql postgres", "sql.postgres", "PostgresTransport", "postgres"),
        ("mysql mariadb", "sql.mysql", "MysqlTransport", "mysql"),
        ("beanstalkd", "beanstalkd", "BeanstalkdTransport", "beanstalkd"),
        ("sqs kombu", "bridge", "kombu_transport", None),
        ("in-memory", "memory", "MemoryTransport", None),
    )
    for scheme in schemes.split()
}

_STORES = {
    scheme: (f"messenger_transports.stores.{module}", name, extra)
    for schemes, module, name, extra in (
        (_REDIS_SCHEMES, "redis", "RedisStore", None),
        ("sqlite", "sqlite", "SqliteStore", None),
        ("postgresql postgres", "postgres", "PostgresStore", "postgres"),
        ("mysql mariadb", "mysql", "MysqlStore", "mysql"),
        ("in-memory", "memory", "MemoryStore", None),
    )
    for scheme in schemes.split()
}

Backend = Callable[[TransportConfig], Transport]
StoreBackend = Callable[[TransportConfig], Store]


def family(scheme: str) -> str:
    """Both kombu+sqs:// and SQLAlchemy's postgresql+psycopg:// go by their first part."""
    first = scheme.partition("+")[0]
    return first if first in ("kombu", "postgresql", "mysql", "mariadb", "sqlite") else scheme


def find_backend(config: TransportConfig) -> Backend:
    backend = _serving(config)
    if config.serializer == "json" and config.default_type is None:
        return backend
    translation = Translation(find_serializer(config), config.default_type)
    return lambda config: translated(backend(config), translation)


def _serving(config: TransportConfig) -> Backend:
    if (scheme := family(config.dsn.scheme)) in _BUILT_IN:
        return cast(Backend, _built_in(config, scheme, *_BUILT_IN[scheme]))
    if scheme == "doctrine":
        raise config.error(
            "doctrine:// names a connection in PHP. Give the database's own DSN, such as "
            "postgresql://user@host/shop. To share messages with PHP, use RabbitMQ or Redis",
            "dsn",
        )
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if scheme not in installed.names:
        known = {*_BUILT_IN, *INLINE_SCHEMES, *installed.names}
        raise config.error(f"no transport serves {scheme}://. {suggest(scheme, known)}", "dsn")
    return cast(Backend, installed[scheme].load())


def store_kind(scheme: str) -> str | None:
    """Equal for all the spellings of one kind of server. None if it cannot be a store."""
    return _STORES[family(scheme)][1] if family(scheme) in _STORES else None


def find_store(config: TransportConfig) -> StoreBackend:
    if (scheme := family(config.dsn.scheme)) not in _STORES:
        raise ConfigurationError(
            f"{scheme}:// cannot be a store. Use redis://, postgresql://, mysql:// or sqlite:///"
        )
    return cast(StoreBackend, _built_in(config, scheme, *_STORES[scheme]))


def _built_in(
    config: TransportConfig, scheme: str, module: str, name: str, extra: str | None
) -> object:
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        if extra is None:
            raise
        raise config.missing_driver(error, scheme, extra) from None
