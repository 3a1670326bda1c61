"""What a message is, and what it is called on the wire."""

import sys
from collections.abc import Iterable
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

# Under pydantic's defaults, binary data would fail to serialize and NaN would arrive as null.
LOSSLESS_JSON = ConfigDict(
    ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
)


class Message(BaseModel):
    """A frozen pydantic model whose unknown fields are ignored.

    `class OrderPlaced(Message, name="shop.order_placed", aliases=["shop.order"])` sets the name
    on the wire, by default the import path, and earlier names that are still understood.

    A class method `upgrade_payload(cls, payload: dict) -> dict` is given the JSON of each message
    that arrives, to bring what an earlier version wrote up to date.
    """

    model_config = ConfigDict(frozen=True, extra="ignore") | LOSSLESS_JSON

    if not TYPE_CHECKING:
        # With the marks of pydantic's own, which therefore does not call it to decode.
        @wraps(BaseModel.__init__)
        def __init__(self, /, *unnamed, **fields):
            if unnamed:
                example = ", ".join(f"{field}=..." for field in type(self).model_fields)
                raise TypeError(
                    f"Give a message's fields by name: {type(self).__name__}({example})"
                )
            super().__init__(**fields)

    def __init_subclass__(
        cls, *, name: str | None = None, aliases: Iterable[str] = (), **kwargs: Any
    ) -> None:
        super().__init_subclass__(**kwargs)
        cls.__wire_name__ = name and _checked(name)  # type: ignore[attr-defined]
        cls.__wire_aliases__ = tuple(  # type: ignore[attr-defined]
            map(_checked, (aliases,) if isinstance(aliases, str) else aliases)
        )


def _checked(name: str) -> str:
    if not name.isprintable():
        raise ValueError(
            f"The name {name!r} has an unprintable character. "
            r'Write the name of a PHP class as a raw string: r"App\Message\Ping".'
        )
    return name.removeprefix("\\")  # PHP allows it in source, and never sends it.


def is_message_class(candidate: object) -> bool:
    return isinstance(candidate, type) and (
        issubclass(candidate, BaseModel) or is_dataclass(candidate)
    )


def wire_name(message_class: type) -> str:
    return vars(message_class).get("__wire_name__") or import_path(message_class)


def wire_aliases(message_class: type) -> tuple[str, ...]:
    return tuple(vars(message_class).get("__wire_aliases__", ()))


def import_path(thing: Any) -> str:
    """The dotted path of a class or function, as another process would import it."""
    module = thing.__module__
    if module == "__main__":
        script = sys.modules[module]
        if script.__spec__:
            module = script.__spec__.name
        elif file := getattr(script, "__file__", None):
            module = Path(file).stem
    return f"{module}.{thing.__qualname__}"
