"""`Ref[Model]`: a field that travels as a primary key. A framework is loaded only by its models."""

from abc import ABC, abstractmethod
from functools import cache, cached_property
from typing import Annotated, Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import CoreSchema, core_schema
lazy from django.core.exceptions import ValidationError
lazy from django.db import router
lazy from sqlalchemy import inspect

from messenger.errors import ConfigurationError, MessengerError
from messenger.handlers.signals import Unrecoverable


class ModelNotFound(Unrecoverable, MessengerError):
    """The row that a `Ref` names is gone."""


class Table(ABC):
    """A model, whichever framework's it is."""

    needs_session = False

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    @abstractmethod
    def key_names(self) -> tuple[str, ...]: ...

    @abstractmethod
    def key_of(self, row: Any) -> tuple[Any, ...]: ...

    @abstractmethod
    def parse(self, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        """From JSON's types to the columns'. Raises `ValueError`."""

    @abstractmethod
    def load(self, parts: tuple[Any, ...], session: Any) -> Any:
        """None if it is gone."""

    @abstractmethod
    async def aload(self, parts: tuple[Any, ...], session: Any) -> Any: ...

    def is_stale(self, row: Any) -> bool:
        """Whether the transaction that it was read in has ended."""
        return False

    def read(self, value: Any) -> Any:
        if isinstance(value, self.model):
            return value
        if type(value) is Key and issubclass(value.__table__.model, self.model):
            return value
        parts = tuple(value) if isinstance(value, list | tuple) else (value,)
        if len(parts) != len(self.key_names) or any(map(_is_no_key, parts)):
            raise ValueError(f"expected a row of {self.model.__name__}, or its primary key")
        return Key(self, self.parse(parts))

    def write(self, value: Any) -> Any:
        value = self.read(value)
        parts = value.__parts__ if type(value) is Key else self.key_of(value)
        if None in parts:
            raise ValueError(
                f"its {self.model.__name__} has no primary key yet. Flush or save the row first"
            )
        return parts[0] if len(parts) == 1 else list(parts)


class Key:
    """Stands for a row that has not been loaded, and has the attributes of its primary key."""

    def __init__(self, table: Table, parts: tuple[Any, ...]) -> None:
        self.__table__, self.__parts__ = table, parts  # No column is called by names like these.
        vars(self).update(zip(table.key_names, parts, strict=True))
        vars(self).setdefault("pk", parts[0] if len(parts) == 1 else parts)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name!r} is not there: outside a handler, a Ref has only its key")

    def __eq__(self, other: object) -> bool:
        table = self.__table__
        if isinstance(other, Key):
            return (table, self.__parts__) == (other.__table__, other.__parts__)
        return isinstance(other, table.model) and table.key_of(other) == self.__parts__

    def __hash__(self) -> int:
        return hash(self.__parts__)

    def __repr__(self) -> str:
        return f"{self.__table__.model.__name__}({', '.join(map(str, self.__parts__))})"


class _SqlAlchemyTable(Table):
    needs_session = True

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        mapper = self.model.__mapper__
        return tuple(mapper.get_property_by_column(column).key for column in mapper.primary_key)

    @cached_property
    def _adapters(self) -> list[TypeAdapter[Any]]:
        return [_adapter_for(column) for column in self.model.__mapper__.primary_key]

    def key_of(self, row: Any) -> tuple[Any, ...]:
        # The identity is known even of a row that has expired, whose attributes take a query.
        return inspect(row).identity or tuple(getattr(row, name) for name in self.key_names)

    def is_stale(self, row: Any) -> bool:
        state = inspect(row)
        return state.has_identity and not (state.session and state.session.in_transaction())

    def parse(self, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(TypeAdapter.validate_python, self._adapters, parts, strict=True))

    def load(self, parts: tuple[Any, ...], session: Any) -> Any:
        return session.get(self.model, parts)

    async def aload(self, parts: tuple[Any, ...], session: Any) -> Any:
        found = self.load(parts, session)
        return await found if hasattr(session, "sync_session") else found


class _DjangoTable(Table):
    @cached_property
    def _fields(self) -> list[Any]:
        return getattr(self.model._meta, "pk_fields", None) or [self.model._meta.pk]

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        return tuple(field.attname for field in self._fields)

    def key_of(self, row: Any) -> tuple[Any, ...]:
        return tuple(getattr(row, name) for name in self.key_names)

    def parse(self, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            return tuple(f.to_python(part) for f, part in zip(self._fields, parts, strict=True))
        except ValidationError as invalid:
            raise ValueError(" ".join(invalid.messages)) from None

    def load(self, parts: tuple[Any, ...], session: Any) -> Any:
        return self._query(parts).first()

    async def aload(self, parts: tuple[Any, ...], session: Any) -> Any:
        return await self._query(parts).afirst()

    def _query(self, parts: tuple[Any, ...]) -> Any:
        # A replica may not have the row yet.
        rows = self.model._base_manager.using(router.db_for_write(self.model))
        return rows.filter(**dict(zip(self.key_names, parts, strict=True)))


@cache
def table_of(model: Any) -> Table:
    if hasattr(model, "__mapper__"):
        return _SqlAlchemyTable(model)
    if hasattr(model, "_base_manager"):
        return _DjangoTable(model)
    raise ConfigurationError(f"Ref takes a SQLAlchemy or Django model, and {model!r} is neither")


def _adapter_for(column: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(column.type.python_type)
    except NotImplementedError:
        return TypeAdapter(Any)


def _is_no_key(part: object) -> bool:
    is_a_row = hasattr(type(part), "__mapper__") or hasattr(type(part), "_base_manager")
    return part is None or is_a_row or isinstance(part, dict | list | Key)


class RefMark:
    def __get_pydantic_core_schema__(self, model: Any, _: object) -> CoreSchema:
        table = table_of(model)
        return core_schema.no_info_after_validator_function(
            table.read,
            core_schema.any_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(table.write),
        )


# Not a `type` statement, under which pydantic would show the mark `T` and not the model.
T = TypeVar("T")
Ref = Annotated[T, RefMark()]
"""`invoice: Ref[Invoice]` takes a row or its key, and gives the handler the row as it is then."""
