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
    "amqp": ("messenger_transports.amqp", "AmqpTransport"),
    "amqps": ("messenger_transports.amqp", "AmqpTransport"),
    "in-memory": ("messenger_transports.memory", "MemoryTransport"),
    "sqlite": ("messenger_transports.sql.sqlite", "SqliteTransport"),
}

Backend = Callable[[TransportConfig], Transport]


def find_backend(config: TransportConfig) -> Backend:
    scheme = config.dsn.scheme
    if scheme in _BUILT_IN:
        module, name = _BUILT_IN[scheme]
        return cast(Backend, getattr(import_module(module), name))
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP)
    if scheme not in installed.names:
        known = {*_BUILT_IN, SYNC_SCHEME, *installed.names}
        raise config.error(f"no transport serves {scheme}://. {suggest(scheme, known)}", "dsn")
    return cast(Backend, installed[scheme].load())
