"""Wiring: from settings to the links, handlers, routing and dispatchers that they describe."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

from messenger.backends import SYNC_SCHEME, find_backend
from messenger.catalog import Catalog
from messenger.dispatcher import BusPolicy, Dispatcher
from messenger.dsn import Dsn
from messenger.errors import ConfigurationError, RoutingError, suggest
from messenger.handlers.handler import Handler
from messenger.handlers.injection import Values
from messenger.handlers.locator import Scanner
from messenger.imports import load, walk
from messenger.link import Link
from messenger.pipeline import Middleware, as_middleware, build
from messenger.retry import RetryStrategy
from messenger.routing import Routing
from messenger.sender import Sender
from messenger.settings.loader import Origin
from messenger.settings.models import DEFAULT_BUS, BusSettings, Settings, TransportSettings
from messenger.transport import TransportConfig
from messenger.worker.limits import Limits, WorkerOptions
from messenger.worker.processor import Source, Workshop
from messenger.worker.worker import Worker

# Symfony's names for steps that are built in here.
_SEND, _HANDLE = "send_message", "handle_message"
_BUILT_IN_MIDDLEWARE = (_SEND, _HANDLE, "validation", "dispatch_after_current_bus")


@dataclass(frozen=True)
class Code:
    """All that comes from importing the user's modules."""

    catalog: Catalog
    handlers: list[Handler]
    routing: Routing
    dispatchers: dict[str, Dispatcher]
    retry_strategies: dict[str, RetryStrategy]


class Application:
    """What the buses of one set of settings share. Building it imports none of the user's code."""

    def __init__(self, settings: Settings, origin: Origin, given: Callable[[str], Values]) -> None:
        """`given` says what the handlers of the bus of a given name may ask for."""
        self.settings = settings
        self.origin = origin
        self.buses = settings.buses or {DEFAULT_BUS: BusSettings()}
        self.default_bus = self._default_bus()
        self.dsns: dict[str, Dsn] = {}
        levels: list[Settings | TransportSettings] = [settings, *settings.transports.values()]
        self.failure_transports = {
            each.failure_transport for each in levels if each.failure_transport
        }
        self._transports = {name: self._link(name) for name in settings.transports}
        self.links = {name: link for name, link in self._transports.items() if link}
        self.failure_links = {name: self._failure_link(name) for name in self.links}
        for key, senders in settings.routing.items():
            with origin.at("routing", _label(key)):
                for sender in senders:
                    _require("transport", sender, settings.transports)
        self._given = given
        self._code: Code | None = None
        self._loading = threading.RLock()

    @property
    def code(self) -> Code:
        if self._code is None:
            with self._loading:
                self._code = self._code or self._load_code()
        return self._code

    def links_named(self, names: Sequence[str], *, with_failures: bool = True) -> list[Link]:
        """With no names: all, or all but the failure transports."""
        for name in names:
            if name not in self._transports:
                raise RoutingError(f"There is no transport {name!r}. {suggest(name, self.links)}")
            if name not in self.links:
                raise RoutingError(f"{name!r} is a sync:// transport, so it has no queue.")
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

    def worker(self, transports: Sequence[str], options: WorkerOptions) -> Worker:
        limits = Limits(options)
        sources = [
            Source(
                link,
                queue,
                self.code.retry_strategies[link.name],
                self.failure_links[link.name],
                holds_failures=link.name in self.failure_transports,
                timeout=self.settings.transports[link.name].timeout,
            )
            for link in self.links_named(transports, with_failures=False)
            for queue in link.queues
        ]
        if wanted := options.get("queues"):
            sources = _only_queues(sources, [wanted] if isinstance(wanted, str) else wanted)
        if not sources:
            raise RoutingError("There is no queue to consume. Add a transport that has one.")
        if not self.code.handlers:
            with self.origin.at("handlers"):
                raise ConfigurationError(
                    "no handler was found, so a worker would park every message. List the "
                    "modules that hold your @handler functions here"
                )
        buses: dict[str | None, Dispatcher] = {None: self.code.dispatchers[self.default_bus]}
        buses.update(self.code.dispatchers.items())
        workshop = Workshop(self.code.catalog, buses)
        return Worker(sources, workshop, limits, self.settings.stop_signals)

    def _default_bus(self) -> str:
        chosen = self.settings.default_bus
        with self.origin.at("default_bus" if chosen else "buses"):
            if chosen is None and len(self.buses) > 1:
                raise ConfigurationError("there are several buses, so name one as `default_bus`")
            return _require("bus", chosen or next(iter(self.buses)), self.buses)

    def _link(self, name: str) -> Link | None:
        settings, transport = self.settings, self.settings.transports[name]
        with self.origin.at("transports", name, "dsn"):
            dsn = self.dsns[name] = Dsn.parse(transport.dsn.get_secret_value())
            if dsn.scheme == SYNC_SCHEME:
                return None
            config = TransportConfig(
                name,
                dsn,
                settings.name,
                transport.options,
                self.origin.root,
                self.origin.dialect,
                transport.serializer or settings.serializer or "json",
                transport.default_type,
            )
            return Link(
                name,
                partial(find_backend(config), config),
                send_timeout=transport.send_timeout or settings.send_timeout,
                max_body_size=transport.max_body_size or settings.max_body_size,
            )

    def _failure_link(self, name: str) -> Link | None:
        own = self.settings.transports[name].failure_transport
        if (chosen := own or self.settings.failure_transport) is None:
            return None
        with self.origin.at(*(("transports", name) if own else ()), "failure_transport"):
            link = self._transports[_require("transport", chosen, self._transports)]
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

    def _load_code(self) -> Code:
        if self.origin.file and str(self.origin.root) not in sys.path:
            sys.path.insert(0, str(self.origin.root))
        catalog = Catalog()
        handlers = self._find_handlers(catalog)
        for index, source in enumerate(self.settings.messages):
            with self.origin.at("messages", index):
                _add_messages(catalog, load(source) if isinstance(source, str) else source)
        routing = Routing()
        for key, senders in self.settings.routing.items():
            with self.origin.at("routing", _label(key)):
                routing.add(key, senders, catalog)
        strategies = {}
        for name, transport in self.settings.transports.items():
            with self.origin.at("transports", name, "retry_strategy", "service"):
                strategies[name] = transport.retry_strategy.resolved()
        shared = self._stack(self.settings.middleware, "middleware")
        dispatchers = {
            name: self._dispatcher(name, shared, handlers, routing) for name in self.buses
        }
        return Code(catalog, handlers, routing, dispatchers, strategies)

    def _find_handlers(self, catalog: Catalog) -> list[Handler]:
        scanner = Scanner(catalog)
        for index, source in enumerate(self.settings.handlers):
            with self.origin.at("handlers", index):
                scanner.add(source)
        with self.origin.at("handlers"):
            handlers = scanner.build(given=list(self._given(self.default_bus)))
            for handler in handlers:
                if (bus := handler.options.bus) is not None:
                    _require("bus", bus, self.buses, asker=handler.name)
                # A bus with no transports at all is how a handler is tried out in a test.
                if (name := handler.options.from_transport) is not None and self._transports:
                    _require("transport", name, self._transports, asker=handler.name)
        return handlers

    def _dispatcher(
        self, name: str, shared: list[Middleware], handlers: list[Handler], routing: Routing
    ) -> Dispatcher:
        bus = self.buses[name]
        defaults = bus.default_middleware or self.settings.default_middleware
        listed = [*self.settings.middleware, *bus.middleware]
        sends, handles = (defaults.enabled or step in listed for step in (_SEND, _HANDLE))
        if not sends and not handles:
            with self.origin.at(*(("buses", name) if bus.default_middleware else ())):
                raise ConfigurationError(
                    f"with `default_middleware: false` the bus does nothing. List {_SEND}, "
                    f"{_HANDLE} or both under its `middleware`"
                )
        stack = shared + self._stack(bus.middleware, "buses", name, "middleware")
        sender = Sender(
            name,
            routing,
            self._transports,
            is_default_bus=name == self.default_bus,
            sends=sends,
            allow_no_senders=defaults.allow_no_senders,
        )
        policy = BusPolicy(stack, handles, defaults.allow_no_handlers)
        return Dispatcher(
            name, policy=policy, handlers=handlers, sender=sender, given=self._given(name)
        )

    def _stack(self, items: Sequence[Any], *path: str) -> list[Middleware]:
        stack = []
        for index, item in enumerate(items):
            if item not in _BUILT_IN_MIDDLEWARE:
                with self.origin.at(*path, index):
                    stack.append(as_middleware(_load_middleware(item)))
        return stack


def _load_middleware(item: Any) -> Any:
    """`path`, `{path: arguments}` or `{id: path, arguments: ...}`; or, in Python, the object."""
    if not isinstance(item, Mapping):
        return load(item) if isinstance(item, str) else item
    if "id" in item and item.keys() <= {"id", "arguments"}:
        item = {item["id"]: item.get("arguments")}
    if len(item) != 1:
        raise ConfigurationError("write a middleware as `path`, or as `path: [arguments]`")
    [(path, arguments)] = item.items()
    found = load(str(path))
    if isinstance(arguments, Mapping):
        return build(found, **arguments)
    if arguments is None or arguments == []:
        return found
    return build(found, *(arguments if isinstance(arguments, list) else [arguments]))


def _add_messages(catalog: Catalog, source: Any) -> None:
    if not isinstance(source, ModuleType):
        catalog.add(source)
        return
    for module in walk(source):
        catalog.add_module(module, plain_models=True)


def _only_queues(sources: list[Source], wanted: Sequence[str]) -> list[Source]:
    known = {source.queue for source in sources}
    for queue in wanted:
        if queue not in known:
            raise RoutingError(f"There is no queue {queue!r} to consume. {suggest(queue, known)}")
    return [s for queue in dict.fromkeys(wanted) for s in sources if s.queue == queue]


def _require(kind: str, name: str, known: Mapping[str, object], asker: str | None = None) -> str:
    if name not in known:
        who = f", which {asker} asks for" if asker else ""
        raise ConfigurationError(f"there is no {kind} {name!r}{who}. {suggest(name, known)}")
    return name


def _label(key: object) -> str:
    return getattr(key, "__name__", None) or str(key)
