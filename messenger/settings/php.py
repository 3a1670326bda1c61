"""What a Symfony file may name that exists only in PHP, and what to use instead."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from messenger.errors import suggest
from messenger.schema import StrictModel

_SERIALIZERS = {
    "json": "json",
    "symfony": "symfony",
    "celery": "celery",
    "messenger.transport.symfony_serializer": "symfony",
    # The framework's own format, and here that is JSON.
    "messenger.transport.native_php_serializer": "json",
}

_CONNECTIONS = "Remove it, and have a @provider give each handler its database session"
_MIDDLEWARE = {
    "doctrine_transaction": (
        "Give the handler a context manager, as in @handler(middleware=[transaction.atomic]), "
        "or a @provider that commits its session"
    ),
    "doctrine_ping_connection": _CONNECTIONS,
    "doctrine_close_connection": _CONNECTIONS,
    "doctrine_clear_entity_manager": _CONNECTIONS,
    "doctrine_open_transaction_logger": _CONNECTIONS,
    "router_context": "Put the address in the message, or in a Stamp of your own",
    "deduplicate_middleware": "Dispatch with `unique=`",
    **dict.fromkeys(
        (
            "add_bus_name_stamp_middleware",
            "failed_message_processing_middleware",
            "reject_redelivered_message_middleware",
            "traceable",
        ),
        "Remove it: Messenger does this by itself",
    ),
}


class _SymfonySerializer(StrictModel):
    format: Literal["json"] = "json"
    context: Any = None


class _SerializerBlock(StrictModel):
    default_serializer: Any = "json"
    symfony_serializer: _SymfonySerializer = Field(default_factory=_SymfonySerializer)


def serializer_name(value: Any) -> Any:
    """`json`, `symfony` or `celery` for all their spellings; else an import path or an object."""
    if isinstance(value, Mapping):
        block = _SerializerBlock.model_validate(value)
        if block.symfony_serializer.context:
            raise ValueError(
                "symfony_serializer.context only means something in PHP. Remove it, and shape the "
                "JSON with the message's own pydantic aliases and serializers"
            )
        value = block.default_serializer
    if not isinstance(value, str) or value in _SERIALIZERS:
        return _SERIALIZERS[value] if isinstance(value, str) else value
    refuse_class(value, "an object with `encode` and `decode`")
    if value.startswith("messenger.transport.") or not {".", ":"} & set(value):
        hint = suggest(value, ("json", "symfony", "celery")).rstrip(".")
        raise ValueError(f"there is no serializer {value!r}. {hint} (or give an import path)")
    return value


def check_middleware(item: Any) -> Any:
    name = item.get("id", next(iter(item), None)) if isinstance(item, Mapping) else item
    if isinstance(name, str):
        if instead := _MIDDLEWARE.get(name.removeprefix("messenger.middleware.")):
            raise ValueError(f"{name!r} only means something in PHP. {instead}")
        refuse_class(name, "an `async def middleware(envelope, call_next)`")
    return item


def refuse_class(name: object, wanted: str) -> None:
    if isinstance(name, str) and "\\" in name:
        raise ValueError(f"{name} is a PHP class. Give the import path of {wanted}")
