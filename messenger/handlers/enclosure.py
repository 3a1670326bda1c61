"""Handler middleware that runs on the handler's own thread, and fills some of its parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from messenger.pipeline import build


@dataclass(frozen=True)
class Subject:
    """The handler that a call is of."""

    name: str
    message_classes: tuple[type, ...]
    takes_list: bool
    discards_missing: bool


@dataclass(frozen=True)
class Scope:
    enter: Callable[[dict[object, Any]], Any]
    """From one call's values to a context manager, which adds what it `provides` to them."""
    provides: tuple[type, ...] = ()
    is_async: bool = False


class AlreadyHandled(Exception):
    """Raised on entering a scope: the handler counts as having succeeded, and is not called."""


class Enclosure(ABC):
    """A handler has at most one: the last that is listed."""

    @abstractmethod
    def bind(self, subject: Subject, is_async: bool, given: Mapping[object, Any]) -> Scope:
        """Raises `ConfigurationError` if it could not work there."""

    @staticmethod
    def of(item: object) -> Enclosure | None:
        if isinstance(item, type) and issubclass(item, Enclosure):
            item = build(item)
        return item if isinstance(item, Enclosure) else None
