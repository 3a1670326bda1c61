"""Counting, purging and paging through a queue's streams."""

import json
from collections.abc import Sequence
from typing import Any

from messenger.transport import Counts, Delivery, Position, Sieve
from messenger_transports.patience import ADMIN_TIMEOUT
from messenger_transports.redis.client import Client
from messenger_transports.redis.entries import read_entry
from messenger_transports.redis.options import Layout, Stream
from messenger_transports.redis.scripts import PRELUDE, TRIM

_COUNT = f"""{PRELUDE}
-- Gives ready, delayed, in flight, and the ms that the oldest has waited. -1 is unknown, or none.
local group, is_shared, time = groups()[ARGV[1]], ARGV[3] == '1', now()
local due = redis.call('ZCOUNT', delayed, '-inf', time)
local later = redis.call('ZCARD', delayed) - due
local returned = group and lapsed(ARGV[1], ARGV[2], 1000000) or {{}}
local after = group and '(' .. group['last-delivered-id'] or '-'
local age = due > 0 and time - redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')[2] or -1
for _, entries in ipairs({{returned, redis.call('XRANGE', stream, after, '+', 'COUNT', 1)}}) do
    if entries[1] then age = math.max(age, time - string.match(entries[1][1], '%d+'), 0) end
end
if not group then return {{redis.call('XLEN', stream) + due, later, 0, age}} end
local unread = math.max(redis.call('XLEN', stream) - group.pending, 0)
if is_shared then unread = group.lag end
return {{unread and unread + #returned + due or -1, later, group.pending - #returned, age}}
"""

_PURGE = f"""{PRELUDE}{TRIM}
-- Drops up to 1,000 waiting messages, and says how many.
local name, is_shared = ARGV[1], ARGV[3] == '1'
local group, ids = groups()[name], {{}}
if is_shared and not group then return 0 end
for _, pending in ipairs(group and lapsed(name, ARGV[2], 500) or {{}}) do
    redis.call('XACK', stream, name, pending[1])
    ids[#ids + 1] = pending[1]
end
local after = group and '(' .. group['last-delivered-id'] or '-'
local unread = redis.call('XRANGE', stream, after, '+', 'COUNT', 500)
for _, entry in ipairs(unread) do ids[#ids + 1] = entry[1] end
if is_shared then -- The other groups still want these, and the delayed ones too.
    if #unread > 0 then redis.call('XGROUP', 'SETID', stream, name, unread[#unread][1]) end
    trim()
    return #ids
end
if #ids > 0 then redis.call('XDEL', stream, unpack(ids)) end
local count = #ids + redis.call('ZCARD', delayed)
redis.call('UNLINK', delayed)
return count
"""

_LAST_ID = (
    "local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1] return last and last[1]"
)
_SIFT = """
-- Gives the entries that pass, and the last id that it looked at, or '' at the end. It stops
-- after a megabyte or so, as the server does nothing else meanwhile.
local command, from, to, limit = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local words, ids = cjson.decode(ARGV[5]), cjson.decode(ARGV[6])
local find, lower = string.find, string.lower
local is_in_word, byte = {}, string.byte
for code = 48, 122 do is_in_word[code] = code < 58 or code > 96 end
local function holds(text, word, is_body)
    local first, last = find(text, word, 1, true)
    while first and is_body do
        if not is_in_word[byte(text, last + 1) or 0] and (
            not is_in_word[byte(text, first - 1) or 0] or byte(text, first - 2) == 92
            or byte(text, first - 6) == 92 -- Behind an escape.
        ) then break end
        first, last = find(text, word, first + 1, true)
    end
    return first
end
local function passes(fields)
    if fields[1] ~= 'id' or fields[2] == '' then return true end
    if next(ids) and not ids[fields[2]] then return false end
    local texts = {}
    for _, word in ipairs(words) do
        local is_found = false
        for i = 2, #fields, 2 do
            texts[i] = texts[i] or lower(fields[i])
            if holds(texts[i], word, fields[i - 1] == 'body') then is_found = true break end
        end
        if not is_found then return false end
    end
    return true
end
local found, room, count = {}, 1048576, 1
while true do
    local entries = redis.call(command, KEYS[1], from, to, 'COUNT', count)
    for _, entry in ipairs(entries) do
        local fields = entry[2]
        if passes(fields) then found[#found + 1] = entry end
        for i = 2, #fields, 2 do room = room - #fields[i] - 100 end
        if #found == limit or room < 0 then return {found, entry[1]} end
    end
    if #entries < count then return {found, ''} end
    from, count = '(' .. entries[count][1], math.min(count * 4, 32)
end
"""
_DELETE = "for _, id in ipairs(ARGV) do redis.call('XDEL', KEYS[1], id) end"


class RedisCursor:
    def __init__(self, client: Client, stream: Stream, sieve: Sieve, last_id: bytes | None) -> None:
        self._client = client
        self._stream = stream
        self._wanted = json.dumps(list(sieve.words)), json.dumps(dict.fromkeys(sieve.ids, True))
        self._command = "XREVRANGE" if sieve.newest_first else "XRANGE"
        self._first = last_id if sieve.newest_first else b"-"
        self._last = b"-" if sieve.newest_first else last_id
        self._reached = sieve.after
        self._has_ended = last_id is None

    async def read(self, limit: int) -> list[Delivery]:
        if self._has_ended:
            return []
        start = "({}-{}".format(*self._reached) if self._reached else self._first
        arguments = (self._command, start, self._last, limit, *self._wanted)
        entries, last = await self._client.run(
            _SIFT, self._stream, *arguments, timeout=ADMIN_TIMEOUT
        )
        self._reached, self._has_ended = _position(last) if last else None, not last
        return [read_entry(self._stream, entry) for entry in entries]

    def reached(self) -> Position | None:
        return None if self._has_ended else self._reached

    def position_of(self, delivery: Delivery) -> Position:
        return _position(delivery.receipt[1])

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            await self._client.run(_DELETE, self._stream, *(d.receipt[1] for d in deliveries))

    async def close(self) -> None:
        """It holds nothing."""


class Inspection:
    """The part of the transport that operators' commands use."""

    _client: Client
    _layout: Layout
    _lease_ms: int

    async def count(self, queue: str) -> Counts:
        each = [await self._about(_COUNT, s, queue) for s in self._layout.sources(queue)]
        ready, delayed, in_flight, ages = zip(*each, strict=True)
        oldest = max(ages) / 1000 if max(ages) >= 0 else None
        return Counts(None if -1 in ready else sum(ready), sum(delayed), sum(in_flight), oldest)

    async def purge(self, queue: str) -> int:
        total = 0
        for stream in self._layout.sources(queue):
            while purged := await self._about(_PURGE, stream, queue):
                total += purged
        return total

    async def browse(self, queue: str) -> RedisCursor:
        return await self.sift(queue, Sieve())

    async def sift(self, queue: str, sieve: Sieve) -> RedisCursor:
        stream = self._layout.own(queue)
        return RedisCursor(self._client, stream, sieve, await self._client.run(_LAST_ID, stream))

    async def _about(self, script: str, stream: Stream, queue: str) -> Any:
        arguments = (queue, self._lease_ms, int(stream.is_shared))
        return await self._client.run(script, stream, *arguments, timeout=ADMIN_TIMEOUT)


def _position(entry_id: bytes) -> Position:
    time, sequence = entry_id.split(b"-")
    return int(time), int(sequence)
