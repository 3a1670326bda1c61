"""Symfony Messenger's JSON format, whose body and `type` header are already the same as ours.

PHP destroys a message that has a stamp header of a class that it lacks, so we write only its own.
"""

import json
import sys
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from messenger import headers as wire
from messenger.codec import codec_for
from messenger.errors import InvalidMessage, UndecodableMessage
from messenger.message import import_path
from messenger.serializers import RawMessage
from messenger.serializers.peer import Peer, state_after
from messenger.transport import Headers

_REDELIVERY = r"X-Message-Stamp-Symfony\Component\Messenger\Stamp\RedeliveryStamp"
_WANTS_AN_OBJECT = ("dict_type", "mapping_type", "model_type", "dataclass_type")


class SymfonySerializer(Peer):
    def encode(self, message: RawMessage) -> RawMessage:
        if _is_python_class(name := message.headers[wire.TYPE]):
            raise InvalidMessage(
                f"PHP has no class {name}, and would destroy the message. Give it the name of the "
                r'PHP class, as in name=r"App\Message\Ping", or use `serializer: json`'
            )
        if wire.read_state(message.headers).due is not None:
            raise InvalidMessage(
                "The delay is longer than this broker can hold, and a PHP worker would not wait "
                "for the rest. Use a shorter one"
            )
        return message

    def decode(self, message: RawMessage) -> RawMessage:
        if wire.TYPE not in message.headers and message.body.startswith((b"O:", b"Tzo")):
            raise UndecodableMessage(
                "It is in PHP's native format, which only PHP can read. Give the sender's "
                "transport `serializer: messenger.transport.symfony_serializer`."
            )
        return RawMessage(message.body, state_after(message.headers, _retries(message.headers)))

    def fields(self, message: RawMessage, message_class: type) -> bytes:
        """PHP writes an empty map, and a message with no properties, as an empty list."""
        if b"[]" not in message.body:
            return message.body
        try:
            codec_for(message_class).load_received(message.body)
        except ValidationError as invalid:
            if places := [
                error["loc"]
                for error in invalid.errors(include_url=False)
                if error["type"] in _WANTS_AN_OBJECT and error["input"] == []
            ]:
                root = [from_json(message.body)]
                for place in places:
                    _make_object(root, (0, *place))
                return to_json(root[0])
        return message.body

    def with_retries(self, headers: Headers, retries: int) -> Headers:
        if _retries(headers) == retries:
            return headers
        others = {name: value for name, value in headers.items() if name != _REDELIVERY}
        return others | ({_REDELIVERY: json.dumps([{"retryCount": retries}])} if retries else {})


def _is_python_class(name: str) -> bool:
    """Since Symfony 8.1 a type may have any name, so only a forgotten `name=` is refused."""
    module, _, last = name.rpartition(".")
    found = getattr(sys.modules.get(module, sys.modules["__main__"]), last, None)
    return "<locals>" in name or (isinstance(found, type) and import_path(found) == name)


def _retries(headers: Headers) -> object:
    with suppress(LookupError, TypeError, ValueError):
        return from_json(headers[_REDELIVERY])[-1]["retryCount"]
    return 0


def _make_object(parent: Any, place: tuple[str | int, ...]) -> None:
    for step in place:
        with suppress(LookupError, TypeError):  # The step names a member of a union.
            if parent[step] == []:
                parent[step] = {}
                return
            parent = parent[step]
