"""From settings to the transports and the store that they describe. It imports no user's code."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module

from messenger.backends import DEFERRED_SCHEME, INLINE_SCHEMES, family, find_backend
from messenger.deferred import Deferral
from messenger.dsn import Dsn
from messenger.errors import ConfigurationError, RoutingError, require, suggest
from messenger.link import Link
from messenger.outbox.database import Kind, OutboxDatabase
from messenger.outbox.dialects import DIALECTS, OUTBOX
from messenger.outbox.tables import Outbox
from messenger.settings.loader import Origin
from messenger.settings.models import DEFAULT_BUS, BusSettings, Settings, TransportSettings
from messenger.shared.rate_limit import RateLimit
from messenger.transport import TransportConfig
from messenger.wiring.store_choice import choose_store
from messenger.workflows.ledger import Ledger
from messenger.workflows.outlets import Outlets

OUTBOX_NAME = "outbox"

_OUTBOX_KINDS: dict[str, Kind] = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
}


class Infrastructure:
    def __init__(self, settings: Settings, origin: Origin) -> None:
        self.settings = settings
        self.origin = origin
        self.buses = settings.buses or {DEFAULT_BUS: BusSettings()}
        self.default_bus = self._default_bus()
        levels: list[Settings | TransportSettings] = [settings, *settings.transports.values()]
        self.failure_transports = {
            each.failure_transport for each in levels if each.failure_transport
        }
        self.configs = configs = {name: self._config(name) for name in settings.transports}
        self.dsns = {name: config.dsn for name, config in configs.items()}
        self.transports = {name: self._link(config) for name, config in configs.items()}
        """None is a `sync://` or a `deferred://` one."""
        self.links = {name: link for name, link in self.transports.items() if link}
        self.failure_links = {name: self._failure_link(name) for name in self.links}
        deferred = [name for name, dsn in self.dsns.items() if dsn.scheme == DEFERRED_SCHEME]
        homes = [link for link in self.links_named((), with_failures=False) if link.queues]
        self.deferral = Deferral(
            {name: self._failure_link(name) for name in deferred}, next(iter(homes), None)
        )
        for key, senders in settings.routing.items():
            with origin.at("routing", getattr(key, "__name__", None) or str(key)):
                for sender in senders:
                    require("transport", sender, settings.transports)
        self.storage = choose_store(settings, origin, configs)
        self.ledger = Ledger(self.storage, settings.keep_batches)
        foreign = {name for name, config in configs.items() if config.serializer != "json"}
        self.outlets = Outlets(self.transports, foreign)
        self.rate_limits = {
            name: RateLimit(self.storage, name, each.limit, each.per)
            for name, each in settings.rate_limits.items()
        }
        self.rate_limiters = {name: self._rate_limiter(name) for name in self.links}
        self.outbox: Outbox | None = None
        if settings.outbox is not None:
            with origin.at("outbox"):
                database = self._outbox_database(Dsn.parse(settings.outbox.get_secret_value()))
            self.use_outbox(database)

    def use_outbox(self, database: OutboxDatabase) -> Outbox:
        with self.origin.at("outbox"):
            if OUTBOX_NAME in self.transports:
                raise ConfigurationError("a transport has this name too. Give it another")
            self.outbox = Outbox(database, self.settings.name)
        return self.outbox

    def require_outbox(self, asker: str) -> Outbox:
        if self.outbox is None:
            raise ConfigurationError(
                f"{asker} needs an outbox. Set `outbox:` to the DSN of the application's own "
                "database, and run `messenger setup`."
            )
        return self.outbox

    def targets(self, names: Sequence[str]) -> tuple[Outbox | None, list[Link]]:
        """For a command that takes `outbox` among the transports. With no names: all."""
        if self.outbox is None or not names:
            return self.outbox, self.links_named(names)
        others = [name for name in names if name != OUTBOX_NAME]
        links = self.links_named(others) if others else []
        return self.outbox if OUTBOX_NAME in names else None, links

    def links_named(self, names: Sequence[str], *, with_failures: bool = True) -> list[Link]:
        """With no names: all, or all but the failure transports."""
        for name in names:
            if name not in self.transports:
                raise RoutingError(f"There is no transport {name!r}. {suggest(name, self.links)}")
            if name not in self.links:
                scheme = self.dsns[name].scheme
                raise RoutingError(f"{name!r} is a {scheme}:// transport, so it has no queue.")
        every = [
            name for name in self.links if with_failures or name not in self.failure_transports
        ]
        return [self.links[name] for name in dict.fromkeys(names or every)]

    def links_to_purge(self, names: Sequence[str]) -> list[Link]:
        if holding := self.failure_transports.intersection(names):
            raise RoutingError(
                f"{min(holding)!r} holds the parked messages. "
                "To delete those, use `messenger failed remove --all`."
            )
        return self.links_named(names, with_failures=False)

    def _outbox_database(self, dsn: Dsn) -> OutboxDatabase:
        if (kind := _OUTBOX_KINDS.get(family(dsn.scheme))) is None:
            raise ConfigurationError(
                f"{dsn.scheme}:// cannot be an outbox. Name the application's own database: "
                "postgresql://, mysql:// or sqlite:///"
            )
        origin = self.origin
        config = TransportConfig(
            OUTBOX_NAME, dsn, self.settings.name, {}, origin.root, origin.dialect
        )
        backend = import_module("messenger_transports.sql.outbox").SqlOutboxDatabase
        try:
            database: OutboxDatabase = backend(config, kind, OUTBOX, DIALECTS[kind].create)
        except ConfigurationError as error:  # A backend places its errors under `transports`.
            raise ConfigurationError(str(error)) from None
        return database

    def _default_bus(self) -> str:
        chosen = self.settings.default_bus
        with self.origin.at("default_bus" if chosen else "buses"):
            if chosen is None and len(self.buses) > 1:
                raise ConfigurationError("there are several buses, so name one as `default_bus`")
            return require("bus", chosen or next(iter(self.buses)), self.buses)

    def _config(self, name: str) -> TransportConfig:
        settings, transport = self.settings, self.settings.transports[name]
        with self.origin.at("transports", name, "dsn"):
            return TransportConfig(
                name,
                Dsn.parse(transport.dsn.get_secret_value()),
                settings.name,
                transport.options,
                self.origin.root,
                self.origin.dialect,
                transport.serializer or settings.serializer or "json",
                transport.default_type,
            )

    def _link(self, config: TransportConfig) -> Link | None:
        if config.dsn.scheme in INLINE_SCHEMES:
            return None
        settings, transport = self.settings, self.settings.transports[config.name]
        with self.origin.at("transports", config.name, "dsn"):
            return Link(
                config.name,
                partial(find_backend(config), config),
                send_timeout=transport.send_timeout or settings.send_timeout,
                max_body_size=transport.max_body_size or settings.max_body_size,
            )

    def _failure_link(self, name: str) -> Link | None:
        own = self.settings.transports[name].failure_transport
        if (chosen := own or self.settings.failure_transport) is None:
            return None
        with self.origin.at(*(("transports", name) if own else ()), "failure_transport"):
            link = self.transports[require("transport", chosen, self.transports)]
            if link is None or not link.queues:
                raise ConfigurationError(f"{chosen!r} has no queue to keep failed messages in")
            if chosen == name:
                return None
            one, other = (replace(self.dsns[each], query={}) for each in (name, chosen))
            if one == other and (shared := set(link.queues) & set(self.links[name].queues)):
                raise ConfigurationError(
                    f"{name!r} and {chosen!r} share the queue {min(shared)!r}, so a parked "
                    "message would run again at once. Give one of them another"
                )
        return link

    def _rate_limiter(self, name: str) -> RateLimit | None:
        if (chosen := self.settings.transports[name].rate_limiter) is None:
            return None
        with self.origin.at("transports", name, "rate_limiter"):
            require("rate limit", chosen, self.rate_limits)
            self.storage.require("a rate limit")
        return self.rate_limits[chosen]
