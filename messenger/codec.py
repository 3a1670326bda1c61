"""Turning an envelope into a JSON body with headers, and back."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, Self

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from messenger import headers as wire
from messenger.envelope import Envelope
from messenger.errors import InvalidMessage, MessageTooLarge, UndecodableMessage, describe
from messenger.message import is_message_class, wire_name
from messenger.schema import summarize
from messenger.stamps import HeadersStamp, LocalStamp, Stamp, UnknownStamp, travelling_stamp_class
from messenger.transport import Headers

_MASK = b'"**********"'
_MAX_HEADER_NAME_BYTES = 128


class ForeignBody(bytes):
    """Another program's bytes, which are what is retried or parked, and the way to their JSON."""

    fields: Callable[[type], bytes]

    def __new__(cls, original: bytes, fields: Callable[[type], bytes]) -> Self:
        body = super().__new__(cls, original)
        body.fields = fields
        return body

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)


class Codec:
    """Reads and writes the JSON of one class."""

    def __init__(self, data_class: type) -> None:
        self.name = wire_name(data_class)
        try:
            adapter: TypeAdapter[Any] = TypeAdapter(data_class)
            adapter.rebuild()
        except (PydanticUserError, NameError) as error:
            problem = str(error).splitlines()[0]
            raise InvalidMessage(f"{self.name} cannot be written as JSON: {problem}") from None
        self._upgrade = getattr(data_class, "upgrade_payload", None)
        self._validator = adapter.validator
        self._serializer = adapter.serializer
        nodes = list(_nodes(adapter.core_schema))
        # An alias that only one direction knows would turn the field into its default.
        self._by_alias = all(
            n.get("serialization_alias") == n.get("validation_alias") for n in nodes
        )
        self._nulls_infinity = any(n.get("type") in ("float", "any") for n in nodes) and any(
            n.get("config", {}).get("ser_json_inf_nan", "null") == "null"
            for n in nodes
            if n.get("type") in ("model", "dataclass")
        )
        classes = [n["cls"] for n in nodes if n.get("type") in ("model", "dataclass")]
        # A class that occurs inside itself is among the definitions.
        is_flat = len(classes) == 1 and adapter.core_schema["type"] != "definitions"
        self._inner_classes = () if is_flat else tuple(classes)

    def dump(self, message: object) -> bytes:
        """The JSON, proved readable: a dataclass or `model_copy` has had no validation yet."""
        try:
            body = self._serializer.to_json(
                message, by_alias=self._by_alias, round_trip=True, warnings=False
            )
            if _MASK in body or (self._nulls_infinity and b"null" in body):
                body = self._dump_restoring(message)
            arrived = self.load(body)
            if self._inner_classes and any(c.__subclasses__() for c in self._inner_classes):
                _refuse_lost_fields(message, arrived, self.name)
        except ValidationError as invalid:
            raise InvalidMessage(f"This {self.name} is invalid: {summarize(invalid)}") from None
        except PydanticSerializationError as error:
            raise InvalidMessage(f"This {self.name} cannot be written as JSON: {error}") from None
        return body

    def load(self, body: bytes | str) -> Any:
        return self._validator.validate_json(body, by_alias=True, by_name=True)

    def load_received(self, body: bytes) -> Any:
        """As `load`, for a body that an earlier version of the class may have written."""
        if self._upgrade is not None and isinstance(payload := from_json(body), dict):
            if not isinstance(payload := self._upgrade(payload), dict):
                raise TypeError("upgrade_payload must return the payload, as a dict")
            body = to_json(payload)
        return self.load(body)

    def _dump_restoring(self, message: object) -> bytes:
        """Pydantic writes a secret as its mask and, by default, infinity and NaN as null."""
        plain, written = (
            self._serializer.to_python(
                message, mode=mode, by_alias=self._by_alias, round_trip=True, warnings=False
            )
            for mode in ("python", "json")
        )
        return to_json(_restore(plain, written), inf_nan_mode="strings")


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict) and isinstance(schema.get("type"), str):
        yield schema
    if isinstance(schema, dict | list | tuple):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from _nodes(child)


def _refuse_lost_fields(sent: Any, arrived: Any, path: str) -> None:
    """Pydantic writes a subclass as the class in the annotation, without its own fields."""
    if is_message_class(type(arrived)) and isinstance(sent, type(arrived)):
        if lost := _fields(sent) - _fields(arrived):
            given, declared = type(sent).__name__, type(arrived).__name__
            raise InvalidMessage(
                f"{path} is a {given}, and would arrive as a {declared}, without `{min(lost)}`. "
                f"Annotate it as `{declared} | {given}`, or give it a plain {declared}."
            )
        for name in _fields(arrived):
            one, other = getattr(sent, name, None), getattr(arrived, name, None)
            _refuse_lost_fields(one, other, f"{path}.{name}")
    elif isinstance(sent, dict) and isinstance(arrived, dict):
        _refuse_lost_fields(list(sent.values()), list(arrived.values()), path)
    elif isinstance(sent, list | tuple) and isinstance(arrived, list | tuple):
        for index, (one, other) in enumerate(zip(sent, arrived, strict=False)):
            _refuse_lost_fields(one, other, f"{path}[{index}]")


def _fields(value: Any) -> set[str]:
    if isinstance(value, BaseModel):
        return {name for name, field in type(value).model_fields.items() if not field.exclude}
    return {field.name for field in dataclasses.fields(value)}


def _restore(plain: Any, written: Any) -> Any:
    if hasattr(plain, "get_secret_value"):
        if isinstance(secret := plain.get_secret_value(), bytes):
            raise InvalidMessage("SecretBytes cannot be sent. Use SecretStr or bytes.")
        return secret
    if isinstance(plain, dict) and isinstance(written, dict) and len(plain) == len(written):
        pairs = zip(written.items(), plain.values(), strict=True)
        return {key: _restore(original, value) for (key, value), original in pairs}
    if isinstance(written, list) and hasattr(plain, "__len__") and len(plain) == len(written):
        return list(map(_restore, plain, written, strict=True))
    return plain if written is None and isinstance(plain, float) else written


@lru_cache(maxsize=4096)
def codec_for(data_class: type) -> Codec:
    return Codec(data_class)


def encode(envelope: Envelope[Any], bus: str | None) -> tuple[bytes, Headers]:
    codec = codec_for(envelope.message.__class__)
    body = codec.dump(envelope.message)
    headers: Headers = {wire.TYPE: codec.name}
    if not envelope.stamps and bus is None:
        return body, headers
    for stamp in envelope.all(HeadersStamp):
        headers |= _checked(stamp.headers)
    stamps = tuple(_dump_stamp(s) for s in envelope.stamps if not isinstance(s, LocalStamp))
    if stamps or bus is not None:
        headers |= wire.with_state({}, wire.FRESH.but(stamps=stamps, bus=bus))
    if (size := wire.size(headers)) > (limit := wire.MAX_BYTES - wire.FAILURE_RESERVE):
        raise MessageTooLarge(
            f"The stamps and headers of this {codec.name} take {size:,} bytes, and the limit is "
            f"{limit:,}. Put large data in the message itself."
        )
    return body, headers


def decode_message(message_class: type, body: bytes) -> Any:
    codec = codec_for(message_class)
    try:
        return codec.load_received(
            body.fields(message_class) if type(body) is ForeignBody else body
        )
    except UndecodableMessage:
        raise
    except ValidationError as invalid:
        problem = summarize(invalid)
    except Exception as error:  # Raised by the class's own validators or `upgrade_payload`.
        problem = describe(error)
    raise UndecodableMessage(f"The body is not a valid {codec.name}: {problem}")


def decode_stamps(state: wire.State) -> tuple[Stamp, ...]:
    return tuple(
        decode_message(stamp_class, to_json(data))
        if (stamp_class := travelling_stamp_class(name))
        else UnknownStamp(name=name, data=data)
        for name, data in state.stamps
    )


def _dump_stamp(stamp: Stamp) -> tuple[str, dict[str, Any]]:
    if isinstance(stamp, UnknownStamp):
        return stamp.name, stamp.data
    codec = codec_for(type(stamp))
    return codec.name, from_json(codec.dump(stamp))


def _checked(headers: Headers) -> Headers:
    for name, value in headers.items():
        if name == wire.TYPE or name.startswith(wire.STATE):
            raise InvalidMessage(f"The header {name!r} is Messenger's own. Choose another name.")
        if not 0 < len(name.encode()) <= _MAX_HEADER_NAME_BYTES:
            raise InvalidMessage(f"A header's name takes 1 to {_MAX_HEADER_NAME_BYTES} bytes.")
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise InvalidMessage(f"The header {name!r} does not fit in 64 bits. Send it as text.")
    return headers
