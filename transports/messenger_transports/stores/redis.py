"""`redis://` as a store. Format version 1; docs/redis.md lists the keys."""

from collections.abc import Sequence
from typing import Any

from messenger.errors import TransportError
from messenger.store import Change, folder_of
from messenger.transport import TransportConfig
from messenger_transports.redis.blocking import BlockingClient
from messenger_transports.redis.options import RedisOptions
from messenger_transports.redis.server import Server
from messenger_transports.stores.common import TIMEOUT, Namespace, add, milliseconds, store_error

_PAGE = 500

_INCREMENT = """
local is_new = redis.call('EXISTS', KEYS[1]) == 0
redis.call('INCRBY', KEYS[1], ARGV[1])
local digits = redis.call('GET', KEYS[1]) -- Lua's numbers hold only 53 bits.
if is_new then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return digits
"""

_COMMIT = """
-- ARGV, for each change: what is expected, the value, the ttl in ms, and where in KEYS its
-- folder's two indexes are (or 0). A value has a leading '=', and '' is none.
local count = #ARGV / 4
for i = 1, count do
    local held = redis.call('GET', KEYS[i])
    if (held and '=' .. held or '') ~= ARGV[4 * i - 3] then return 0 end
end
local now
if #KEYS > count then
    local time = redis.call('TIME')
    now = time[1] * 1000 + math.floor(time[2] / 1000)
end
for i = 1, count do
    local key, value, ttl, at = KEYS[i], ARGV[4 * i - 2], ARGV[4 * i - 1], tonumber(ARGV[4 * i])
    local is_kept = value ~= '' and ttl ~= '0'
    if not is_kept then redis.call('DEL', key)
    elseif ttl == '' then redis.call('SET', key, string.sub(value, 2))
    else redis.call('SET', key, string.sub(value, 2), 'PX', ttl) end
    if at > 0 and is_kept then
        redis.call('ZADD', KEYS[at], 0, key)
        redis.call('ZADD', KEYS[at + 1], ttl == '' and 'inf' or now + ttl + 1, key)
    elseif at > 0 then
        redis.call('ZREM', KEYS[at], key)
        redis.call('ZREM', KEYS[at + 1], key)
    end
end
for at = count + 1, #KEYS, 2 do
    local names, expiries = KEYS[at], KEYS[at + 1]
    local expired = redis.call('ZRANGEBYSCORE', expiries, 0, '(' .. now, 'LIMIT', 0, count + 100)
    for _, key in ipairs(expired) do
        if redis.call('EXISTS', key) == 0 then
            redis.call('ZREM', names, key)
            redis.call('ZREM', expiries, key)
        end
    end
    -- The indexes go when the last of their keys does.
    local last = redis.call('ZRANGE', expiries, -1, -1, 'WITHSCORES')[2]
    for _, index in ipairs(last and {names, expiries} or {}) do
        if last == 'inf' then redis.call('PERSIST', index)
        else redis.call('PEXPIREAT', index, tonumber(last) + 1000) end
    end
end
return 1
"""

_SCAN = """
-- Gives the next keys, each with its value, or with nothing if it has expired.
local found = {}
for _, key in ipairs(redis.call('ZREVRANGEBYLEX', KEYS[1], ARGV[1], '-', 'LIMIT', 0, ARGV[2])) do
    local value = redis.call('GET', key)
    found[#found + 1] = {key, value}
    if not value then
        redis.call('ZREM', KEYS[1], key)
        redis.call('ZREM', KEYS[2], key)
    end
end
return found
"""


class RedisStore:
    def __init__(self, config: TransportConfig) -> None:
        self._client = BlockingClient(Server(config, config.parse(RedisOptions)))
        app_name = config.require_app_name()
        self._entries = Namespace(app_name, "store:v1:")
        self._names = Namespace(app_name, "store-names:v1:")
        self._expiries = Namespace(app_name, "store-expiries:v1:")

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call("MGET", *map(self._entries.name, keys)) if keys else []

    def put(self, key: str, value: bytes, ttl: float | None) -> None:
        self._call("SET", self._entries.name(key), value, *_expiry(ttl))

    def take(self, key: str) -> bytes | None:
        value: bytes | None = self._call("GETDEL", self._entries.name(key))
        return value

    def increment(self, key: str, by: int, ttl: float | None) -> int:
        name, by = self._entries.name(key), add(None, by)
        try:
            if ttl is None:
                return int(self._client.call(TIMEOUT, "INCRBY", name, by))
            return int(self._client.run(TIMEOUT, _INCREMENT, 1, name, by, milliseconds(ttl)))
        except TransportError as error:
            if "not an integer" in str(error) or "would overflow" in str(error):
                raise ValueError("it does not hold a whole number that fits in 64 bits") from None
            raise store_error(error) from None

    def commit(self, changes: Sequence[Change]) -> bool:
        if len(changes) == 1:
            key, expected, value, ttl = changes[0]
            if expected is None and value is not None and not folder_of(key):
                return bool(self._call("SET", self._entries.name(key), value, "NX", *_expiry(ttl)))
        keys = [self._entries.name(change.key) for change in changes]
        indexes_at: dict[str | None, int] = {None: 0}
        arguments: list[Any] = []
        for key, expected, value, ttl in changes:
            if (folder := folder_of(key)) and folder not in indexes_at:
                indexes_at[folder] = len(keys) + 1
                keys += self._indexes(folder)
            lifetime = "" if ttl is None else milliseconds(ttl)
            arguments += (_marked(expected), _marked(value), lifetime, indexes_at[folder])
        return not changes or bool(self._run(_COMMIT, keys, *arguments))

    def scan(self, folder: str, limit: int) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        below, count = b"+", min(limit, _PAGE)
        while len(found) < limit:
            page = self._run(_SCAN, self._indexes(folder), below, count)
            live = [(self._entries.key(name), value) for name, value in page if value is not None]
            found.update(live[: limit - len(found)])
            if len(page) < count:
                break
            below, count = b"(" + page[-1][0], _PAGE
        return found

    def now(self) -> float:
        # A script, so that a cluster always asks the same node.
        seconds, microseconds = self._run("return redis.call('TIME')", [self._entries.name("")])
        return int(seconds) + int(microseconds) / 1e6

    def setup(self) -> None:
        """It needs nothing but a server that answers."""
        self.now()

    def close(self) -> None:
        self._client.close()

    def _indexes(self, folder: str) -> list[bytes]:
        return [self._names.name(folder), self._expiries.name(folder)]

    def _call(self, *command: Any) -> Any:
        try:
            return self._client.call(TIMEOUT, *command)
        except TransportError as error:
            raise store_error(error) from None

    def _run(self, script: str, keys: Sequence[bytes], *arguments: Any) -> Any:
        try:
            return self._client.run(TIMEOUT, script, len(keys), *keys, *arguments)
        except TransportError as error:
            raise store_error(error) from None


def _expiry(ttl: float | None) -> tuple[str | int, ...]:
    if ttl is None:
        return ()
    return ("PX", milliseconds(ttl)) if ttl > 0 else ("PXAT", 1)


def _marked(value: bytes | None) -> bytes:
    return b"" if value is None else b"=" + value
