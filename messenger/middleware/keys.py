"""A guard's key: a template over the message's fields, or a function of the message."""

import dataclasses
import re
from collections.abc import Callable
from string import Formatter
from typing import Any

from pydantic import BaseModel

from messenger.errors import ConfigurationError, suggest
from messenger.handlers.guard import Site
from messenger.pipeline import accepts, is_async

Key = str | Callable[[Any], object]


class _Fields:
    def __init__(self, message: object) -> None:
        self._message = message

    def __getitem__(self, name: str) -> object:
        return getattr(self._message, name)


def bind_key(key: Key, site: Site) -> Callable[[Any], str]:
    if not isinstance(key, str):
        if not callable(key) or is_async(key) or not accepts(key, 1):
            raise ConfigurationError(
                f"a key of {site.handler} is neither a template, such as 'report:{{user_id}}', "
                "nor a plain function of the message"
            )
        return lambda message: str(key(message))
    try:
        paths = [path for _, path, _, _ in Formatter().parse(key) if path is not None]
    except ValueError as error:
        raise ConfigurationError(f"the key {key!r} of {site.handler} is broken: {error}") from None
    for path in paths:
        for message_class in site.message_classes:
            if problem := _problem(message_class, re.sub(r"\[.*", "", path).split(".")):
                raise ConfigurationError(f"the key {key!r} of {site.handler} {problem}")
    return lambda message: key.format_map(_Fields(message))


def _problem(owner: Any, path: list[str]) -> str | None:
    if isinstance(owner, type) and issubclass(owner, BaseModel):
        fields = {name: field.annotation for name, field in owner.model_fields.items()}
    elif dataclasses.is_dataclass(owner):
        fields = {field.name: field.type for field in dataclasses.fields(owner)}  # type: ignore[misc]
    else:
        return None
    name, *rest = path
    if name not in fields and not hasattr(owner, name):
        return f"names {name!r}, which is no field of {owner.__name__}. {suggest(name, fields)}"
    return _problem(fields.get(name), rest) if rest else None
