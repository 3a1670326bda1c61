"""Giving a handler its message with the current row in place of each `Ref`'s key."""

import dataclasses
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from operator import is_
from typing import Annotated, Any

from pydantic import BaseModel

from messenger.errors import ConfigurationError
from messenger.handlers.enclosure import Subject
from messenger.handlers.refs import Key, ModelNotFound, RefMark, Table, table_of
from messenger.handlers.signals import Discard
from messenger.message import is_message_class

Found = dict[Key, Any]


class Rows:
    def __init__(self, subject: Subject, tables: list[Table], session_type: type | None) -> None:
        self.session_type = session_type
        self._subject = subject
        self._tables = tables

    @classmethod
    def of(cls, subject: Subject, is_async: bool, provided: Iterable[object]) -> Rows | None:
        """None if none of the handler's messages has a `Ref`."""
        seen: set[object] = set()
        tables = [table for each in subject.message_classes for table in _tables(each, seen)]
        if not any(table.needs_session for table in tables):
            return cls(subject, tables, None) if tables else None
        kinds = ("AsyncSession", "Session") if is_async else ("Session",)
        classes = [each for each in provided if isinstance(each, type)]
        for kind in kinds:
            for each in classes:
                bases = {(base.__module__.split(".")[0], base.__name__) for base in each.__mro__}
                if ("sqlalchemy", kind) in bases:
                    return cls(subject, tables, each)
        raise ConfigurationError(
            f"{subject.name} takes a message with a Ref, and has no {kinds[0]} to load the row. "
            f"Give it the middleware Transactional, or write a @provider of {kinds[0]}"
        )

    def call(self, invoke: Callable[[Any], Any], given: Any, session: Any) -> Any:
        """`given` is the message, or the list of them."""
        found = {key: key.__table__.load(key.__parts__, session) for key in self._keys(given)}
        if not self._subject.takes_list:
            return invoke(self._filled(given, found))
        whole, missing = self._sort(given, found)
        return _merged(invoke([*whole.values()]) if whole else None, [*whole], missing)

    async def acall(self, invoke: Callable[[Any], Any], given: Any, session: Any) -> Any:
        keys = self._keys(given)
        found = {key: await key.__table__.aload(key.__parts__, session) for key in keys}
        if not self._subject.takes_list:
            return await invoke(self._filled(given, found))
        whole, missing = self._sort(given, found)
        return _merged(await invoke([*whole.values()]) if whole else None, [*whole], missing)

    def _keys(self, given: Any) -> list[Key]:
        keys: list[Key | None] = []

        def note(value: Any) -> Any:
            keys.append(self._key_to_load(value))
            return value

        _swap(given, note)
        return [key for key in dict.fromkeys(keys) if key is not None]

    def _key_to_load(self, value: Any) -> Key | None:
        """An inline message has the row itself, which will do while a change to it can be saved."""
        if type(value) is Key:
            return value
        for table in self._tables:
            if isinstance(value, table.model) and table.is_stale(value):
                return Key(table, table.key_of(value))
        return None

    def _filled(self, message: Any, found: Found) -> Any:
        def row_of(value: Any) -> Any:
            if (key := self._key_to_load(value)) is None or key not in found:
                return value
            if (row := found[key]) is not None:
                return row
            if self._subject.discards_missing:
                raise Discard
            raise ModelNotFound(f"{key!r} is no longer in the database.")

        return _swap(message, row_of)

    def _sort(self, messages: list[Any], found: Found) -> tuple[dict[int, Any], dict[int, Any]]:
        """A row that is gone fails its own message, and no other of the list."""
        whole, missing = {}, {}
        for place, message in enumerate(messages):
            try:
                whole[place] = self._filled(message, found)
            except (Discard, ModelNotFound) as error:
                missing[place] = error
        return whole, missing


def _merged(errors: Any, places: list[int], missing: dict[int, Any]) -> Any:
    if errors is not None and not isinstance(errors, Mapping):
        return errors
    original = dict(enumerate(places))  # What is no place stays wrong, for the caller to refuse.
    return missing | {original.get(place, -1): error for place, error in (errors or {}).items()}


def _swap(value: Any, row_of: Callable[[Any], Any]) -> Any:
    """The value itself if it holds no key, and otherwise a copy."""
    kind = type(value)
    if kind is Key or hasattr(kind, "__mapper__"):
        return row_of(value)
    if kind in (list, tuple, set, frozenset):
        items = [_swap(item, row_of) for item in value]
        return value if all(map(is_, items, value, strict=True)) else kind(items)
    if kind is dict:
        return value | changes if (changes := _changes(value.items(), row_of)) else value
    if is_message_class(kind):
        fields = ((name, getattr(value, name)) for name in _field_names(kind))
        if changes := _changes(fields, row_of):
            value = copy(value)
            for name, new in changes.items():
                object.__setattr__(value, name, new)
    return value


def _changes(items: Iterable[tuple[Any, Any]], row_of: Callable[[Any], Any]) -> dict[Any, Any]:
    return {name: new for name, old in items if (new := _swap(old, row_of)) is not old}


def _field_names(kind: Any) -> Iterable[str]:
    if issubclass(kind, BaseModel):
        return [*kind.model_fields]
    return [field.name for field in dataclasses.fields(kind)]


def _tables(annotation: Any, seen: set[object]) -> Iterator[Table]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated and RefMark in map(type, arguments):
        yield table_of(arguments[0])
        return
    named = typing.get_origin(annotation) or annotation
    if isinstance(named, typing.TypeAliasType) and named not in seen:
        seen.add(named)
        arguments = (*arguments, named.__value__)
    elif is_message_class(annotation) and annotation not in seen:
        seen.add(annotation)
        arguments = _annotations(annotation)
    for argument in arguments:
        yield from _tables(argument, seen)


def _annotations(kind: Any) -> tuple[Any, ...]:
    if issubclass(kind, BaseModel):
        if kind is not BaseModel:
            kind.model_rebuild(raise_errors=False)
        return tuple(field.rebuild_annotation() for field in kind.model_fields.values())
    with suppress(NameError):
        return tuple(typing.get_type_hints(kind, include_extras=True).values())
    return tuple(field.type for field in dataclasses.fields(kind))
