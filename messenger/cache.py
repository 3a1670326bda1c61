"""`bus.cache`: JSON values and pydantic models, kept in the store."""

import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar, overload

from pydantic import BaseModel
from pydantic_core import from_json

from messenger.codec import codec_for, decode_message
from messenger.errors import UndecodableMessage
from messenger.locks import Lock
from messenger.loops import ASYNCIO, BLOCKING, Pace, in_thread, run_without_loop
from messenger.message import wire_name
from messenger.storage import Storage, key_for
from messenger.store import Change
from messenger.units import to_seconds

logger = logging.getLogger("messenger.store")

T = TypeVar("T")
Ttl = float | timedelta | None

MAX_VALUE_BYTES = 16 * 1024 * 1024

_MISS: Any = object()
_MODEL = "\0model"
_MODEL_AS_JSON = json.dumps(_MODEL).encode()
_POLL = 0.05

_model_classes: dict[str, type] = {}


class Cache:
    """A `ttl` is seconds or a timedelta; with none, the value stays until it is forgotten."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def get(self, key: str, default: Any = None) -> Any:
        return _load(self._storage.store.get([key_for("cache", key)])[0], default)

    def has(self, key: str) -> bool:
        """True for a stored None too."""
        return self._storage.store.get([key_for("cache", key)]) != [None]

    def put(self, key: str, value: object, ttl: Ttl = None) -> None:
        self._storage.store.put(key_for("cache", key), _dump(value), _seconds(ttl))

    def add(self, key: str, value: object, ttl: Ttl = None) -> bool:
        """Put it only if the key is absent, and say whether it was."""
        change = Change(key_for("cache", key), None, _dump(value), _seconds(ttl))
        return self._storage.store.commit([change])

    def pull(self, key: str, default: Any = None) -> Any:
        """Get it and forget it. Of several callers, one gets it."""
        return _load(self._storage.store.take(key_for("cache", key)), default)

    def forget(self, key: str) -> bool:
        """True if it was there."""
        return self._storage.store.take(key_for("cache", key)) is not None

    def increment(self, key: str, by: int = 1, ttl: Ttl = None) -> int:
        """An absent key starts at 0 and gets the `ttl`. One that is there keeps its own."""
        if type(by) is not int:
            raise TypeError(f"A counter moves by whole numbers, not by {by!r}.")
        try:
            return self._storage.store.increment(key_for("cache", key), by, _seconds(ttl))
        except ValueError as error:
            raise ValueError(f"Cannot count on the key {key!r}: {error}.") from None

    def decrement(self, key: str, by: int = 1, ttl: Ttl = None) -> int:
        return self.increment(key, -by, ttl)

    def remember(self, key: str, ttl: Ttl, compute: Callable[[], T]) -> T:
        """The value, computed if it is absent: by one caller, while the others wait."""
        if inspect.iscoroutinefunction(compute):
            raise TypeError("For an `async def`, use `await cache.aremember(...)`.")
        value: T = run_without_loop(self._remember(BLOCKING, key, ttl, compute))
        return value

    def remember_forever(self, key: str, compute: Callable[[], T]) -> T:
        return self.remember(key, None, compute)

    async def aget(self, key: str, default: Any = None) -> Any:
        return await in_thread(self.get, key, default)

    async def ahas(self, key: str) -> bool:
        return await in_thread(self.has, key)

    async def aput(self, key: str, value: object, ttl: Ttl = None) -> None:
        await in_thread(self.put, key, value, ttl)

    async def aadd(self, key: str, value: object, ttl: Ttl = None) -> bool:
        return await in_thread(self.add, key, value, ttl)

    async def apull(self, key: str, default: Any = None) -> Any:
        return await in_thread(self.pull, key, default)

    async def aforget(self, key: str) -> bool:
        return await in_thread(self.forget, key)

    async def aincrement(self, key: str, by: int = 1, ttl: Ttl = None) -> int:
        return await in_thread(self.increment, key, by, ttl)

    async def adecrement(self, key: str, by: int = 1, ttl: Ttl = None) -> int:
        return await in_thread(self.decrement, key, by, ttl)

    @overload
    async def aremember(self, key: str, ttl: Ttl, compute: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def aremember(self, key: str, ttl: Ttl, compute: Callable[[], T]) -> T: ...
    async def aremember(self, key: str, ttl: Ttl, compute: Callable[[], Any]) -> Any:
        return await self._remember(ASYNCIO, key, ttl, compute)

    @overload
    async def aremember_forever(self, key: str, compute: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def aremember_forever(self, key: str, compute: Callable[[], T]) -> T: ...
    async def aremember_forever(self, key: str, compute: Callable[[], Any]) -> Any:
        return await self.aremember(key, None, compute)

    async def _remember(self, pace: Pace, key: str, ttl: Ttl, compute: Callable[[], Any]) -> Any:
        seconds = _seconds(ttl)
        while (value := await pace.call(self.get, key, _MISS)) is _MISS:
            lock = Lock(self._storage, key, kind="computing")
            if not await lock.acquire_at(pace, wait=False):
                await pace.sleep(_POLL)
                continue
            try:
                if (value := await pace.call(self.get, key, _MISS)) is not _MISS:
                    return value
                value = compute()
                data = _dump(await value if inspect.isawaitable(value) else value)
                await pace.call(self._storage.store.put, key_for("cache", key), data, seconds)
                return _load(data, None)  # As every later caller will get it.
            finally:
                lock.let_expire()
                await pace.call(lock.release)
        return value


def _seconds(ttl: Ttl) -> float | None:
    return None if ttl is None else to_seconds(ttl)


def _tagged(value: object) -> dict[str, str]:
    if not isinstance(value, BaseModel):
        raise TypeError(
            f"The cache takes JSON values and pydantic models, not {type(value).__name__}. "
            "Put it in a model."
        )
    codec = codec_for(type(value))
    _model_classes[codec.name] = type(value)
    return {_MODEL: codec.name, "json": codec.dump(value).decode()}


_encoder = json.JSONEncoder(separators=(",", ":"), default=_tagged)


def _dump(value: object) -> bytes:
    if len(data := _encoder.encode(value).encode()) > MAX_VALUE_BYTES:
        raise ValueError(f"This value takes {len(data):,} bytes, and the cache's limit is 16 MiB.")
    return data


def _load(data: bytes | None, default: Any) -> Any:
    if data is None:
        return default
    if b"\\u" not in data:
        return from_json(data)
    try:
        return json.loads(data, object_hook=_untagged if _MODEL_AS_JSON in data else None)
    except UndecodableMessage as error:  # As after a deploy that changed the model.
        logger.warning("A cached value counts as absent. %s", error)
        return default


def _untagged(data: dict[str, Any]) -> Any:
    if not isinstance(name := data.get(_MODEL), str):
        return data
    if name not in _model_classes:  # A name picks among the classes defined; it imports none.
        _model_classes.update((name, c) for c in _subclasses(BaseModel) if wire_name(c) == name)
    if name not in _model_classes:
        raise UndecodableMessage(f"It holds a {name}, which this process has not imported.")
    return decode_message(_model_classes[name], data["json"].encode())


def _subclasses(parent: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(parent)
    for child in children:
        yield child
        yield from _subclasses(child)
