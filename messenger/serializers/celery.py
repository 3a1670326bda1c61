"""Celery's task protocol, version 2, in JSON. A task's name is a message's; its arguments are the
message's fields."""

import dataclasses
import json
from base64 import b64encode
from datetime import UTC, datetime
from math import ceil
from time import time
from typing import Any

from pydantic_core import to_json

from messenger import headers as wire
from messenger.errors import UndecodableMessage
from messenger.serializers import RawMessage
from messenger.serializers.peer import Peer, state_after
from messenger.transport import Headers

_CANVAS = {
    "chain": "a chain",
    "chord": "a chord",
    "callbacks": "a link",
    "errbacks": "a link_error",
}
_NO_CANVAS = to_json(dict.fromkeys(_CANVAS))


class CelerySerializer(Peer):
    def encode(self, message: RawMessage) -> RawMessage:
        headers = dict(message.headers)
        due = wire.read_state(headers).due
        task = {
            "lang": "py",
            "task": headers.pop(wire.TYPE),
            "id": message.id,
            "root_id": headers.pop(wire.CORRELATION, message.id),
            "parent_id": headers.pop(wire.CAUSATION, None),
            "retries": 0,
            "eta": due and datetime.fromtimestamp(due / 1000, UTC).isoformat(),
        }
        return RawMessage(b"[[],%b,%b]" % (message.body, _NO_CANVAS), headers | task)

    def decode(self, message: RawMessage) -> RawMessage:
        task = message.headers
        if not (isinstance(task.get("task"), str) and isinstance(task.get("id"), str)):
            raise UndecodableMessage(
                "It has no `task` and `id` headers, so it is not a Celery task of protocol 2."
            )
        eta = _instant(task, "eta")
        due = ceil(eta * 1000) if eta and eta > time() else None
        headers = {wire.TYPE: task["task"], **state_after(task, task.get("retries"), due)}
        for ours, theirs in ((wire.CORRELATION, "root_id"), (wire.CAUSATION, "parent_id")):
            if task.get(theirs) not in (None, task["id"]):
                headers[ours] = task[theirs]
        return RawMessage(message.body, headers, task["id"])

    def fields(self, message: RawMessage, message_class: type) -> bytes:
        if (expires := _instant(message.headers, "expires")) and expires < time():
            raise UndecodableMessage(f"The task expired at {message.headers['expires']}.")
        args, kwargs = _arguments(message)
        names = _field_names(message_class)
        if len(args) > len(names):
            raise UndecodableMessage(
                f"The task has {len(args)} positional arguments, and {message_class.__name__} has "
                f"fields for {len(names)}. Add the others, in the task's order."
            )
        return to_json(dict(zip(names, args, strict=False)) | kwargs)

    def with_retries(self, headers: Headers, retries: int) -> Headers:
        return {**headers, "retries": retries} if "retries" in headers else headers


def _arguments(message: RawMessage) -> tuple[list[Any], dict[str, Any]]:
    try:
        body = json.loads(message.body, object_hook=_untagged)
    except ValueError:
        raise UndecodableMessage(
            "The task is not plain JSON. Have its sender use task_serializer='json', with no "
            "compression."
        ) from None
    match body:
        case [list(args), dict(kwargs), dict() | None as embedded]:
            if found := [name for key, name in _CANVAS.items() if (embedded or {}).get(key)]:
                raise UndecodableMessage(
                    f"The task has {found[0]}, whose other tasks Messenger cannot start. "
                    "Send it to a queue that Celery's workers read."
                )
            return args, kwargs
    raise UndecodableMessage("The task's body is not Celery's [args, kwargs, embed].")


def _untagged(value: dict[str, Any]) -> Any:
    """Kombu tags what JSON lacks. Pydantic knows the types from the fields."""
    if value.keys() != {"__type__", "__value__"}:
        return value
    match value["__type__"], value["__value__"]:
        case "uuid", {"hex": digits}:
            return digits
        case "bytes", str(text):
            return b64encode(text.encode()).decode()
    return value["__value__"]


def _field_names(message_class: Any) -> list[str]:
    if dataclasses.is_dataclass(message_class):
        return [field.name for field in dataclasses.fields(message_class) if field.init]
    return list(message_class.model_fields)


def _instant(headers: Headers, name: str) -> float | None:
    if not (text := headers.get(name)):
        return None
    try:
        instant = datetime.fromisoformat(text)
    except TypeError, ValueError:
        raise UndecodableMessage(f"The task's `{name}` is not an ISO 8601 time.") from None
    return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()
