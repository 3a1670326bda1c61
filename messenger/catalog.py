"""The message classes that an application knows, by the names that they have on the wire."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType

from pydantic import BaseModel

from messenger.errors import ConfigurationError
from messenger.events import Event, LifecycleEvent
from messenger.message import Message, import_path, is_message_class, wire_aliases, wire_name

_ROOTS = (object, BaseModel, Message, Event)


class Catalog:
    def __init__(self) -> None:
        self._by_name: dict[str, type] = {}
        self._handled: list[type] = []

    @property
    def classes(self) -> list[type]:
        return sorted(set(self._by_name.values()), key=wire_name)

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def add(self, message_class: type) -> None:
        if message_class in _ROOTS or not is_message_class(message_class):
            return
        if issubclass(message_class, LifecycleEvent):  # Nothing on the wire may pass for one.
            return
        for name in _names(message_class):
            known = self._by_name.setdefault(name, message_class)
            if import_path(known) != import_path(message_class):
                raise ConfigurationError(
                    f"{import_path(known)} and {import_path(message_class)} are both called "
                    f"{name!r} on the wire. Give one of them another name="
                )

    def add_module(self, module: ModuleType, *, plain_models: bool) -> None:
        """Its `Message`s and, if asked, the other models and dataclasses that it defines."""
        for value in list(vars(module).values()):
            if not issubclass(type(value), type):
                continue
            if Message in value.__mro__ or (plain_models and value.__module__ == module.__name__):
                self.add(value)

    def add_handled(self, classes: Iterable[type]) -> None:
        """A handler takes the subclasses of these too, wherever they are defined."""
        for handled in classes:
            self.add(handled)
            if handled not in (object, BaseModel):
                self._handled.append(handled)

    def find(self, name: str) -> type | None:
        if name not in self._by_name:
            for subclass in _subclasses(self._handled):
                if name in _names(subclass):
                    with suppress(ConfigurationError):
                        self.add(subclass)
        return self._by_name.get(name)


def _names(message_class: type) -> tuple[str, ...]:
    return (wire_name(message_class), *wire_aliases(message_class))


def _subclasses(classes: Iterable[type]) -> Iterator[type]:
    for parent in classes:
        children: list[type] = type.__subclasses__(parent)
        yield from children
        yield from _subclasses(children)
