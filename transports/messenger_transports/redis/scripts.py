"""Every change to a queue, as Lua that the server runs atomically. Redis 6.2 commands only.

A stream entry has the fields `id`, `headers` (JSON) and `body`. A delayed message is a member of a
sorted set, scored by when it is due on the server's clock: a 32-character token, the id as JSON, a
line feed, the headers, a line feed, the body. A script does not roll back, so each adds before it
removes. KEYS are always a stream and its sorted set.

On Symfony's stream an entry has one field, `message`, and a delayed member is that field's value.
"""

PRELUDE = """
local stream, delayed = KEYS[1], KEYS[2]
local foreign_lease = 0
local function bindings_key(group) -- In the stream's own slot, as a cluster requires.
    return (string.match(stream, '^{.*') or '{' .. stream .. '}') .. ':bindings:' .. group
end
local function now()
    local time = redis.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end
local function fields(list)
    local map = {}
    for i = 1, #list, 2 do map[list[i]] = list[i + 1] end
    return map
end
local function groups()
    local found = {}
    if redis.call('EXISTS', stream) == 1 then
        for _, list in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
            local group = fields(list)
            found[group.name] = group
        end
    end
    return found
end
local function lapsed(group, lease, limit)
    local found = {}
    local idle = redis.call('XPENDING', stream, group, 'IDLE', lease, '-', '+', limit + 2000)
    for _, pending in ipairs(idle) do
        -- A consumer's name ends in its own lease, which may be longer than ours.
        local theirs = tonumber(string.match(pending[2], '@(%d+)$')) or foreign_lease
        if #found < limit and pending[3] >= theirs then found[#found + 1] = pending end
    end
    return found
end
"""

TRIM = """
-- A shared stream keeps what any group has yet to read or to acknowledge.
local function trim()
    local low_time, low_sequence, low_id
    for name, group in pairs(groups()) do
        local oldest = group.pending > 0 and redis.call('XPENDING', stream, name)[2]
        local time, sequence = string.match(oldest or group['last-delivered-id'], '(%d+)-(%d+)')
        if not oldest then sequence = sequence + 1 end
        local t, s = tonumber(time), tonumber(sequence)
        if not low_id or t < low_time or (t == low_time and s < low_sequence) then
            low_time, low_sequence, low_id = t, s, time .. '-' .. sequence
        end
    end
    if low_id then redis.call('XTRIM', stream, 'MINID', low_id) end
end
"""

SEND = f"""{PRELUDE}
-- ARGV: the kind of stream, the binding keys that the sender believes it to have, and the messages
-- in one string, as each argument costs the client dearly. Each is a delay in ms, three lengths,
-- and the id (or the member's head), headers and body. Gives 1, or the real keys if they differ.
if ARGV[1] ~= 'own' then
    local all = {{}}
    for name in pairs(groups()) do
        local keys = redis.call('SMEMBERS', bindings_key(name))
        for _, key in ipairs(#keys > 0 and keys or {{'#'}}) do all[#all + 1] = key .. '\\n' end
    end
    table.sort(all)
    if table.concat(all) ~= ARGV[2] then return table.concat(all) end
end
local packed, at = ARGV[3], 1
while at <= #packed do
    local delay, id_size, headers_size, body_size, id_at = struct.unpack('>dI4I4I4', packed, at)
    local headers_at, body_at = id_at + id_size, id_at + id_size + headers_size
    at = body_at + body_size
    local id = string.sub(packed, id_at, headers_at - 1)
    local headers = string.sub(packed, headers_at, body_at - 1)
    local body = string.sub(packed, body_at, at - 1)
    if ARGV[1] == 'symfony' then
        if delay == 0 then redis.call('XADD', stream, '*', 'message', body)
        else redis.call('ZADD', delayed, now() + delay + 1, body) end
    elseif delay == 0 then
        redis.call('XADD', stream, '*', 'id', id, 'headers', headers, 'body', body)
    else
        redis.call('ZADD', delayed, now() + delay + 1, id .. '\\n' .. headers .. '\\n' .. body)
    end
end
return 1
"""

CREATE_GROUP = f"""{PRELUDE}
-- ARGV: the group, what may be done ('look', 'add' or 'replace'), and its binding keys. A group
-- with none takes everything. Only `setup` takes a key away, as newer workers may want it.
local exists, bindings = groups()[ARGV[1]], bindings_key(ARGV[1])
if ARGV[2] == 'look' then return exists and 1 or 0 end
if exists and ARGV[2] == 'add' then
    if redis.call('EXISTS', bindings) == 1 then
        for i = 3, math.max(#ARGV, 3) do -- A full server refuses even an SADD that adds nothing.
            local key = ARGV[i] or '#'
            local is_new = redis.call('SISMEMBER', bindings, key) == 0
            if is_new then redis.call('SADD', bindings, key) end
        end
    end
    return 1
end
if not exists then redis.call('XGROUP', 'CREATE', stream, ARGV[1], '0', 'MKSTREAM') end
redis.call('DEL', bindings)
if #ARGV > 2 then redis.call('SADD', bindings, unpack(ARGV, 3)) end
return 1
"""

FETCH = f"""{PRELUDE}
-- Gives the entries; if there are none, the last id to wait behind and the ms until one is due;
-- and the group's binding keys.
local group, consumer, lease, limit, tidy = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5]
local kind, is_full = ARGV[6], false
-- A PHP worker never renews its hold on a message.
if kind == 'symfony' then foreign_lease = tonumber(ARGV[7]) end
local function entry_of(member)
    if kind == 'symfony' then return 'message', member end
    local id_end = string.find(member, '\\n', 1, true)
    local headers_end = string.find(member, '\\n', id_end + 1, true)
    return 'id', cjson.decode(string.sub(member, 33, id_end - 1)),
        'headers', string.sub(member, id_end + 1, headers_end - 1),
        'body', string.sub(member, headers_end + 1)
end
for _, member in ipairs(redis.call('ZRANGEBYSCORE', delayed, '-inf', now(), 'LIMIT', 0, limit)) do
    -- A full server refuses this, and must still let workers drain it.
    local added = redis.pcall('XADD', stream, '*', entry_of(member))
    is_full = type(added) == 'table'
    if is_full then break end
    redis.call('ZREM', delayed, member)
end
local entries = {{}}
for _, pending in ipairs(lapsed(group, lease, limit)) do
    local entry = redis.call('XCLAIM', stream, group, consumer, lease, pending[1])[1]
    if entry then entries[#entries + 1] = {{entry[1], entry[2], pending[4]}}
    else redis.call('XACK', stream, group, pending[1]) end -- Somebody deleted it by hand.
end
if #entries < limit then
    local read = redis.call(
        'XREADGROUP', 'GROUP', group, consumer, 'COUNT', limit - #entries, 'STREAMS', stream, '>')
    for _, entry in ipairs(read and read[1][2] or {{}}) do entries[#entries + 1] = entry end
end
if tidy == '1' then
    for _, list in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
        local other = fields(list)
        if other.pending == 0 and other.idle > tonumber(lease) and other.name ~= consumer then
            redis.call('XGROUP', 'DELCONSUMER', stream, group, other.name)
        end
    end
end
if #entries > 0 then
    local keys = kind ~= 'own' and redis.call('SMEMBERS', bindings_key(group)) or {{}}
    return {{entries, '', -1, keys}}
end
local due = not is_full and redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')[2]
local due_in = due and math.max(due - now(), 0) or -1
return {{entries, groups()[group]['last-delivered-id'], due_in, {{}}}}
"""

SETTLE = f"""{PRELUDE}{TRIM}
-- Acts only on the entries that this consumer still owns, and gives the ids of the others.
local group, consumer, action, is_shared = ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1'
local earliest, latest, ids = ARGV[5], ARGV[6], ARGV[7]
local owned, ours, lost = {{}}, {{}}, {{}}
local held = redis.pcall('XPENDING', stream, group, earliest, latest, 1000000, consumer)
if held.err and not string.find(held.err, 'NOGROUP') then return held end
for _, pending in ipairs(held) do owned[pending[1]] = pending[4] end
for id in string.gmatch(ids, '%S+') do
    if owned[id] then ours[#ours + 1] = id else lost[#lost + 1] = id end
end
if action == 'release' then
    -- Nobody's, and idle since 1970, so that the next fetch claims it. It is not counted.
    for _, id in ipairs(ours) do
        redis.call('XCLAIM', stream, group, 'released', 0, id,
            'TIME', 1, 'RETRYCOUNT', math.max(owned[id] - 1, 0), 'JUSTID')
    end
    return lost
end
for first = 1, #ours, 1000 do -- Lua can unpack only so many.
    local some = {{unpack(ours, first, math.min(first + 999, #ours))}}
    if action == 'extend' then
        some[#some + 1] = 'JUSTID'
        redis.call('XCLAIM', stream, group, consumer, 0, unpack(some))
    else
        redis.call('XACK', stream, group, unpack(some))
        if not is_shared then redis.call('XDEL', stream, unpack(some)) end
    end
end
if action == 'ack' and is_shared then trim() end
return lost
"""

# An ACL may forbid it.
INFO = "local info = redis.pcall('INFO') return type(info) == 'string' and info or ''"
