"""Finding the handlers and providers in modules, classes and objects."""

import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from messenger.catalog import Catalog
from messenger.errors import ConfigurationError
from messenger.handlers.decorators import HandlerOptions, handler_options, is_provider
from messenger.handlers.guard import Site
from messenger.handlers.handler import Handler
from messenger.handlers.injection import Injector, ManagerFactory, Values
from messenger.imports import load, walk
from messenger.message import import_path
from messenger.pipeline import name_of

_scanning: ContextVar[tuple[str, ...]] = ContextVar("messenger.scanning", default=())


class Scanner:
    """Gathers what is marked, each thing once however many modules import it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._providers: list[Callable[..., Any]] = []
        self._found: list[Any] = []

    def add(self, source: object) -> None:
        """An import path, a module, a marked function, or a class or object with marked methods."""
        if not isinstance(source, str):
            self._add(source)
            return
        if source in _scanning.get():
            raise ConfigurationError(
                f"the bus is used while {source} is being imported, which every worker and command "
                'would repeat. Move that into a function, or under `if __name__ == "__main__":`'
            )
        token = _scanning.set((*_scanning.get(), source))
        try:
            self._add(load(source))
        finally:
            _scanning.reset(token)

    def _add(self, source: object) -> None:
        if isinstance(source, ModuleType):
            for module in walk(source):
                self._catalog.add_module(module, plain_models=False)
                for value in list(vars(module).values()):
                    self._take(value, instances=False)
        elif not self._take(source, instances=True):
            raise ConfigurationError(f"{name_of(source)} is not marked with @handler or @provider")

    def build(
        self, given: Values, site: Site, around: Iterable[ManagerFactory] = ()
    ) -> list[Handler]:
        injector = Injector(self._providers, given, around)
        classes = [found for found in self._found if isinstance(found, type)]
        by_name: dict[str, Handler] = {}
        for found in self._found:
            # A base class's methods run as those of its subclass, not once more on their own.
            if any(found in other.__mro__[1:] for other in classes) or inspect.isabstract(found):
                continue
            for built in _handlers_of(found, injector, site):
                if by_name.setdefault(built.name, built) is not built:
                    raise ConfigurationError(
                        f"two handlers are called {built.name}, and a retry could not tell which "
                        "of them failed. Give one another name with @handler(name=...)"
                    )
                self._catalog.add_handled(built.message_classes)
        return list(by_name.values())

    def _take(self, value: Any, *, instances: bool) -> bool:
        is_class = issubclass(type(value), type)
        if is_provider(value):
            found = self._providers
        elif handler_options(value) or (
            (is_class or instances) and _marked_methods(value if is_class else type(value))
        ):
            found = self._found
        else:
            return False
        if value not in found:
            found.append(value)
        return True


def _marked_methods(subscriber: type) -> dict[str, HandlerOptions]:
    members = {
        name: member for base in reversed(subscriber.__mro__) for name, member in vars(base).items()
    }
    marked = {name: options for name in members if (options := handler_options(members[name]))}
    if options := handler_options(subscriber):
        marked["__call__"] = options
    return marked


def _handlers_of(found: Any, injector: Injector, site: Site) -> list[Handler]:
    if not isinstance(found, type) and (options := handler_options(found)):
        return [Handler(options.name or name_of(found), found, options, injector, site)]
    subscriber = found if isinstance(found, type) else type(found)
    if found is subscriber:
        injector = injector.with_subscriber(subscriber)
    handlers = []
    for method, options in _marked_methods(subscriber).items():
        name = options.name or f"{import_path(subscriber)}.{method}"
        takes_self = found is subscriber and inspect.isfunction(
            inspect.getattr_static(subscriber, method)
        )
        function = getattr(found, method)
        owner = found if takes_self else None
        handlers.append(Handler(name, function, options, injector, site, owner))
    return handlers
