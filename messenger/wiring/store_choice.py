"""Which server is the store: the one that `store:` names, or else the transports' only one."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from messenger.backends import INLINE_SCHEMES, find_store, store_kind
from messenger.dsn import Dsn
from messenger.errors import ConfigurationError
from messenger.settings.loader import Origin
from messenger.settings.models import Settings
from messenger.shared.storage import Storage
from messenger.store import Store
from messenger.transport import TransportConfig, TransportOptions

_MEMORY = "in-memory"
_USUAL_PORTS = {
    store_kind("redis"): 6379,
    store_kind("postgres"): 5432,
    store_kind("mysql"): 3306,
}


def choose_store(
    settings: Settings, origin: Origin, transports: Mapping[str, TransportConfig]
) -> Storage:
    queued = [config for config in transports.values() if config.dsn.scheme not in INLINE_SCHEMES]
    lease = min((c.lease() for c in queued), default=TransportOptions().lease)

    def config_of(dsn: str) -> TransportConfig:
        return TransportConfig(
            "store", Dsn.parse(dsn), settings.name, {}, origin.root, origin.dialect
        )

    if settings.store is not None:
        with origin.at("store"):
            config = config_of(settings.store.get_secret_value())
            storage = Storage(
                _builder(config), min(lease, config.lease()) if queued else config.lease()
            )
            storage.require("")
        return storage
    shared = [config for config in queued if config.dsn.scheme != _MEMORY]
    servers = {
        _server(config): config for config in reversed(shared) if store_kind(config.dsn.scheme)
    }
    if not shared and (queued or origin.file is None):
        storage = Storage(_builder(config_of(f"{_MEMORY}://")), lease)
        storage.is_local_unasked = not queued
        return storage
    if len(servers) != 1:
        lack = "use several servers that could be one" if servers else "have no server to be one"
        return Storage(None, lease, f"the transports {lack}")
    [config] = servers.values()
    if settings.name is None and store_kind(config.dsn.scheme) != store_kind("sqlite"):
        return Storage(None, lease, "there is no top-level `name` to prefix its keys")
    return Storage(_builder(replace(config, serializer="json")), lease)


def _builder(config: TransportConfig) -> Callable[[], Store]:
    def build() -> Store:
        try:
            return find_store(config)(config)
        except ConfigurationError as error:  # A backend places its errors under `transports`.
            raise ConfigurationError(str(error)) from None

    return build


def _server(config: TransportConfig) -> object:
    dsn, kind = config.dsn, store_kind(config.dsn.scheme)
    database = dsn.path.strip("/")
    if kind == store_kind("redis") and not database.isdecimal():  # Then the path names a stream.
        options = {**config.options, **dsn.query}
        database = str(options.get("dbindex") or options.get("db") or 0)
    return kind, dsn.host, dsn.port or _USUAL_PORTS.get(kind), database
