"""From a DSN's scheme to the backend that serves it, imported only when it is used."""

from collections.abc import Callable
from importlib import import_module
from typing import cast

from messenger.errors import suggest
from messenger.transport import Transport, TransportConfig

SYNC_SCHEME = "sync"
ENTRY_POINT_GROUP = "messenger.transports"

# Listed here, not as entry points, because scanning those takes tens of milliseconds.
_BUILT_IN = {
    scheme: (f"messenger_transports.{module}", name, extra)
    for schemes, module, name, extra in (
        ("amqp amqps", "amqp", "AmqpTransport", None),
        ("redis rediss valkey valkeys", "redis", "RedisTransport", None),
        ("sqlite", "sql.sqlite", "SqliteTransport", None),
        ("postgresql postgres", "sql.postgres", "PostgresTransport", "postgres"),
        ("mysql mariadb", "sql.mysql", "MysqlTransport", "mysql"),
        ("beanstalkd", "beanstalkd", "BeanstalkdTransport", "beanstalkd"),
        ("sqs kombu", "bridge", "kombu_transport", None),
        ("in-memory", "memory", "MemoryTransport", None),
    )
    for scheme in schemes.split()
}

Backend = Callable[[TransportConfig], Transport]


def find_backend(config: TransportConfig) -> Backend:
    scheme = config.dsn.scheme
    # Both kombu+sqs:// and SQLAlchemy's postgresql+psycopg:// go by their first part.
    if (family := scheme.partition("+")[0]) in (
        "kombu",
        "postgresql",
        "mysql",
        "mariadb",
        "sqlite",
    ):
        scheme = family
    if scheme in _BUILT_IN:
        module, name, extra = _BUILT_IN[scheme]
        try:
            return cast(Backend, getattr(import_module(module), name))
        except ImportError as error:
            if extra is None:
                raise
            raise config.missing_driver(error, scheme, extra) from None
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP)
    if scheme not in installed.names:
        known = {*_BUILT_IN, SYNC_SCHEME, *installed.names}
        raise config.error(f"no transport serves {scheme}://. {suggest(scheme, known)}", "dsn")
    return cast(Backend, installed[scheme].load())
