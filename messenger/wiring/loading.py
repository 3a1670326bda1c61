"""Importing the user's modules, and building the handlers, routing and buses that they make."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from pydantic_core import to_json

from messenger.catalog import Catalog
from messenger.codec import decode_message
from messenger.dispatcher import BusPolicy, Dispatcher
from messenger.errors import ConfigurationError, UndecodableMessage, require
from messenger.handlers.enclosure import Enclosure
from messenger.handlers.guard import Guard, Site
from messenger.handlers.handler import Handler
from messenger.handlers.injection import ManagerFactory, Values
from messenger.handlers.lifecycle import Lifecycle
from messenger.handlers.locator import Scanner
from messenger.imports import load, walk
from messenger.message import is_message_class, wire_name
from messenger.operations.tracing import traced
from messenger.pipeline import Middleware, as_middleware, build, name_of
from messenger.retry import RetryStrategy
from messenger.routing import Routing, find_class
from messenger.sender import Sender
from messenger.settings.features import ScheduleSettings
from messenger.wiring.infrastructure import Infrastructure
from messenger.workflows.batches import Batches
from messenger.workflows.engine import Engine
from messenger.workflows.schedule import Schedule
from messenger.workflows.timing import Cron, Every, Timing, time_zone
lazy from messenger.mail import Mailer

# Symfony's names for steps that are built in here.
_SEND, _HANDLE = "send_message", "handle_message"
_BUILT_IN_MIDDLEWARE = (_SEND, _HANDLE, "validation", "dispatch_after_current_bus")


@dataclass(frozen=True)
class Code:
    """All that comes from importing the user's modules."""

    catalog: Catalog
    handlers: list[Handler]
    routing: Routing
    dispatchers: dict[str | None, Dispatcher]
    """None is the default one."""
    engine: Engine
    retry_strategies: dict[str, RetryStrategy]
    schedules: list[Schedule]


@dataclass(frozen=True)
class Additions:
    """What a framework's integration adds to the user's code."""

    handlers: list[Any] = field(default_factory=list)
    """Anything that the setting `handlers` takes."""
    around_handlers: list[ManagerFactory] = field(default_factory=list)
    """Entered around each call of a handler or an `on_failure`, first, and on its own thread."""


class Loader:
    def __init__(
        self, infrastructure: Infrastructure, given: Callable[[str], Values], additions: Additions
    ) -> None:
        """`given` says what the handlers of the bus of a given name may ask for."""
        self._base = infrastructure
        self._settings = infrastructure.settings
        self._at = infrastructure.origin.at
        self._given = given
        self._additions = additions
        self._catalog = Catalog()
        self._routing = Routing()

    def load(self, batches: Batches) -> Code:
        base, settings = self._base, self._settings
        if base.origin.file and str(base.origin.root) not in sys.path:
            sys.path.insert(0, str(base.origin.root))
        scanner = self._scan()
        shared, guards = self._stack(settings.middleware, "middleware")
        handlers = self._build_handlers(scanner, guards)
        for index, source in enumerate(settings.messages):
            with self._at("messages", index):
                self._add_messages(load(source) if isinstance(source, str) else source)
        for key, senders in settings.routing.items():
            with self._at("routing", getattr(key, "__name__", None) or str(key)):
                self._routing.add(key, senders, self._catalog)
        strategies = {}
        for name, transport in settings.transports.items():
            with self._at("transports", name, "retry_strategy", "service"):
                strategies[name] = transport.retry_strategy.resolved()
        buses: dict[str | None, Dispatcher] = {}
        lifecycle = Lifecycle(handlers, lambda *event: buses[None].notify(*event))
        engine = Engine(
            base.outlets, base.ledger, lifecycle, self._catalog, buses, batches, base.deferral.take
        )
        for name in base.buses:
            buses[name] = self._dispatcher(name, shared, handlers, engine)
        buses[None] = buses[base.default_bus]
        schedules = self._schedules()
        return Code(self._catalog, handlers, self._routing, buses, engine, strategies, schedules)

    def _scan(self) -> Scanner:
        scanner = Scanner(self._catalog)
        for index, source in enumerate(self._settings.handlers):
            with self._at("handlers", index):
                scanner.add(source)
        for source in self._additions.handlers:
            scanner.add(source)
        if self._settings.mailer is not None:
            with self._at("mailer"):
                dsn = self._settings.mailer.get_secret_value()
                scanner.add(Mailer(dsn, root=self._base.origin.root))
        return scanner

    def _build_handlers(self, scanner: Scanner, guards: list[Any]) -> list[Handler]:
        base = self._base
        site = Site(base.storage, base.rate_limits, tuple(guards))
        with self._at("handlers"):
            handlers = scanner.build(
                self._given(base.default_bus), site, self._additions.around_handlers
            )
            for handler in handlers:
                options = handler.options
                if options.bus is not None:
                    require("bus", options.bus, base.buses, asker=handler.name)
                # A bus with no transports at all is how a handler is tried out in a test.
                for name in (options.from_transport, options.queue_on) if base.transports else ():
                    if name is not None:
                        require("transport", name, base.transports, asker=handler.name)
        return handlers

    def _add_messages(self, source: Any) -> None:
        if not isinstance(source, ModuleType):
            self._catalog.add(source)
            return
        for module in walk(source):
            self._catalog.add_module(module, plain_models=True)

    def _dispatcher(
        self, name: str, shared: list[Middleware], handlers: list[Handler], engine: Engine
    ) -> Dispatcher:
        bus = self._base.buses[name]
        defaults = bus.default_middleware or self._settings.default_middleware
        listed = [*self._settings.middleware, *bus.middleware]
        sends, handles = (defaults.enabled or step in listed for step in (_SEND, _HANDLE))
        if not sends and not handles:
            with self._at(*(("buses", name) if bus.default_middleware else ())):
                raise ConfigurationError(
                    f"with `default_middleware: false` the bus does nothing. List {_SEND}, "
                    f"{_HANDLE} or both under its `middleware`"
                )
        own, guards = self._stack(bus.middleware, "buses", name, "middleware")
        if guards:
            with self._at("buses", name, "middleware"):
                raise ConfigurationError(
                    f"{name_of(guards[0])} stands around a handler. Put it in "
                    "@handler(middleware=[...]), or in the top-level `middleware` for them all"
                )
        sender = Sender(
            name,
            self._routing,
            self._base.transports,
            deferred=self._base.deferral.failure_links.keys(),
            is_default_bus=name == self._base.default_bus,
            sends=sends,
            allow_no_senders=defaults.allow_no_senders,
        )
        with self._at("tracing"):
            spans, workflows = traced(self._settings.tracing, sender, self._base.dsns, engine)
        return Dispatcher(
            name,
            policy=BusPolicy(spans + shared + own, handles, defaults.allow_no_handlers),
            handlers=handlers,
            sender=sender,
            given=self._given(name),
            workflows=workflows,
            lifecycle=engine.tools.lifecycle,
        )

    def _stack(self, items: Sequence[Any], *path: str) -> tuple[list[Middleware], list[Any]]:
        stack, guards = [], []
        for index, item in enumerate(items):
            if item not in _BUILT_IN_MIDDLEWARE:
                with self._at(*path, index):
                    found = _load_middleware(item)
                    if guard := Guard.of(found) or Enclosure.of(found):
                        guards.append(guard)
                    else:
                        stack.append(as_middleware(found))
        return stack, guards

    def _schedules(self) -> list[Schedule]:
        by_name: dict[str, Schedule] = {}
        for index, entry in enumerate(self._settings.schedule):
            with self._at("schedule", index):
                schedule = self._schedule(entry, index)
                if by_name.setdefault(schedule.name, schedule) is not schedule:
                    raise ConfigurationError(
                        f"two schedules are called {schedule.name!r}. Give each its own `name`"
                    )
                self._base.storage.require("a schedule")
        return list(by_name.values())

    def _schedule(self, entry: ScheduleSettings, index: int) -> Schedule:
        base, message = self._base, entry.message
        timing: Timing = Every(entry.every or 1)
        if entry.cron is not None:
            with self._at("schedule", index, "timezone"):
                zone = time_zone(entry.timezone)
            with self._at("schedule", index, "cron"):
                timing = Cron(entry.cron, zone)
        if isinstance(message, str):
            message = find_class(message, self._catalog)
        if not is_message_class(message if isinstance(message, type) else type(message)):
            raise ConfigurationError(f"{name_of(message)} is not a message")
        if isinstance(message, type):
            try:
                message = decode_message(message, to_json(entry.body))
            except UndecodableMessage as error:
                raise ConfigurationError(f"{error}. Give its fields under `body`") from None
        transport = entry.transport and require("transport", entry.transport, base.transports)
        if not (transport or self._routing.transports_for(type(message))):
            # Inline, it would have no retries, and would hold up the other schedules.
            queued = (name for name, link in base.links.items() if link.queues)
            transport = next((name for name in queued if name not in base.failure_transports), None)
        name = entry.name or wire_name(type(message))
        return Schedule(name, message, timing, transport, entry.missed)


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
