"""`bus.cache`: JSON values and pydantic models, kept in the store."""

import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from functools import partial
from secrets import token_hex
from typing import Any, overload

from pydantic import BaseModel
from pydantic_core import from_json

from messenger.codec import codec_for, decode_message
from messenger.errors import UndecodableMessage
from messenger.loops import ASYNCIO, BLOCKING, Pace, in_thread, run_without_loop
from messenger.message import wire_name
from messenger.shared.locks import Lock
from messenger.shared.storage import Storage, key_for
from messenger.store import Change
from messenger.units import to_seconds

logger = logging.getLogger("messenger.store")

Ttl = float | timedelta | None

MAX_VALUE_BYTES = 16 * 1024 * 1024

_MISS: Any = object()
_WITH_MODELS = b"m1:"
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

    def remember[T](self, key: str, ttl: Ttl, compute: Callable[[], T]) -> T:
        """The value, computed if it is absent: by one caller, while the others wait."""
        value: T = self.get(key, _MISS)
        if value is _MISS:
            value = run_without_loop(self._compute_once(BLOCKING, key, ttl, compute))
        return value

    def remember_forever[T](self, key: str, compute: Callable[[], T]) -> T:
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
    async def aremember[T](self, key: str, ttl: Ttl, compute: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def aremember[T](self, key: str, ttl: Ttl, compute: Callable[[], T]) -> T: ...
    async def aremember(self, key: str, ttl: Ttl, compute: Callable[[], Any]) -> Any:
        value = await self.aget(key, _MISS)
        return await self._compute_once(ASYNCIO, key, ttl, compute) if value is _MISS else value

    @overload
    async def aremember_forever[T](self, key: str, compute: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def aremember_forever[T](self, key: str, compute: Callable[[], T]) -> T: ...
    async def aremember_forever(self, key: str, compute: Callable[[], Any]) -> Any:
        return await self.aremember(key, None, compute)

    async def _compute_once(
        self, pace: Pace, key: str, ttl: Ttl, compute: Callable[[], Any]
    ) -> Any:
        seconds, lock = _seconds(ttl), Lock(self._storage, key, kind="computing")
        while not await lock.acquire_at(pace, wait=False):
            await pace.sleep(_POLL)
            if (value := await pace.call(self.get, key, _MISS)) is not _MISS:
                return value
        try:
            if (value := await pace.call(self.get, key, _MISS)) is not _MISS:
                return value
            if inspect.iscoroutine(value := compute()) and pace is BLOCKING:
                value.close()
                raise TypeError("For an `async def`, use `await cache.aremember(...)`.")
            data = _dump(await value if inspect.isawaitable(value) else value)
            await pace.call(self._storage.store.put, key_for("cache", key), data, seconds)
            return _load(data, None)  # As every later caller will get it.
        finally:
            lock.let_expire()
            await pace.call(lock.__exit__)


def _seconds(ttl: Ttl) -> float | None:
    return None if ttl is None else to_seconds(ttl)


_encode_plain = json.JSONEncoder(separators=(",", ":")).encode


def _dump(value: object) -> bytes:
    try:
        data = _encode_plain(value).encode()
    except TypeError:
        tag = token_hex(8)  # Random, so that no dict in the value can pass for a model.
        text = json.dumps(value, separators=(",", ":"), default=partial(_tagged, tag))
        data = _WITH_MODELS + f"{tag}:{text}".encode()
    if len(data) > MAX_VALUE_BYTES:
        raise ValueError(f"This value takes {len(data):,} bytes, and the cache's limit is 16 MiB.")
    return data


def _tagged(tag: str, value: object) -> dict[str, list[str]]:
    if not isinstance(value, BaseModel):
        raise TypeError(
            f"The cache takes JSON values and pydantic models, not {type(value).__name__}. "
            "Put it in a model."
        ) from None
    codec = codec_for(type(value))
    _model_classes[codec.name] = type(value)
    return {tag: [codec.name, codec.dump(value).decode()]}


def _load(data: bytes | None, default: Any) -> Any:
    if data is None:
        return default
    if not data.startswith(_WITH_MODELS):
        try:
            return from_json(data)
        except ValueError:  # It is the quicker, but refuses deep nesting and lone surrogates.
            return json.loads(data)
    _, tag, text = data.decode().split(":", 2)
    try:
        return json.loads(text, object_hook=lambda it: _model(*it[tag]) if tag in it else it)
    except UndecodableMessage as error:  # As after a deploy that changed the model.
        logger.warning("A cached value counts as absent. %s", error)
        return default


def _model(name: str, text: str) -> Any:
    if name not in _model_classes:  # A name picks among the classes defined; it imports none.
        _model_classes.update((name, c) for c in _subclasses(BaseModel) if wire_name(c) == name)
    if name not in _model_classes:
        raise UndecodableMessage(f"It holds a {name}, which this process has not imported.")
    return decode_message(_model_classes[name], text.encode())


def _subclasses(parent: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(parent)
    for child in children:
        yield child
        yield from _subclasses(child)
