-- Put in front of every script. `K` holds the keys that the script's own `-- keys:` line declares.

-- A script happens at one instant.
local instant
local function now_ms()
  if not instant then
    local time = redis.call('TIME')
    instant = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return instant
end

-- A whole number as text. Lua's and Redis's own conversions treat it as a float, which takes several times as long.
local function digits(number)
  return string.format('%d', number)
end

-- Adds a value, or a pair of them, to the end of a list.
local function append(list, first, second)
  local length = #list
  list[length + 1] = first
  list[length + 2] = second
end

-- One command for a list of members or of pairs costs Redis and its log far less than a command for each.
local function call_with_all(command, key, arguments)
  -- Lua cannot unpack a list of any length.
  local MOST = 4000
  for first = 1, #arguments, MOST do
    redis.call(command, key, unpack(arguments, first, math.min(first + MOST - 1, #arguments)))
  end
end

local function setting(name)
  return tonumber(redis.call('HGET', K.job, name)) or 0
end

local function wake(topic)
  redis.call('PUBLISH', WAKE_CHANNEL, string.match(KEYS[1], '{(.-)}') .. ':' .. topic)
end

-- A job's `bytes` count what it holds, for its namespace's quota: see `quotas/meter.py`.
-- These are about what Redis spends on a field of a hash beside its value, and on a rollout's state and queue entries.
local FIELD_BYTES, ROLLOUT_BYTES = 128, 512

local function count_bytes(change)
  -- What was stored before jobs were counted is freed without having been added.
  if redis.call('HINCRBY', K.job, 'bytes', digits(change)) < 0 then redis.call('HSET', K.job, 'bytes', 0) end
end

-- Stores a list of names and values in `data`. The names are new.
local function add_data(fields)
  local bytes = 0
  for i = 2, #fields, 2 do bytes = bytes + FIELD_BYTES + #fields[i] end
  call_with_all('HSET', K.data, fields)
  if bytes > 0 then count_bytes(bytes) end
end

local function replace_field(hash, name, value)
  local old_bytes = redis.call('HSTRLEN', hash, name)
  count_bytes(redis.call('HSET', hash, name, value) * FIELD_BYTES + #value - old_bytes)
end

local function remove_fields(hash, names)
  local bytes = 0
  for _, name in ipairs(names) do bytes = bytes + redis.call('HSTRLEN', hash, name) end
  count_bytes(-bytes - redis.call('HDEL', hash, unpack(names)) * FIELD_BYTES)
end

-- Whether the job's namespace has reached its quota, at which new work waits, and its ceiling, at which live attempts
-- can store no more.
local function quota_reached()
  local quota, others, own = unpack(redis.call('HMGET', K.job, 'quota', 'others_bytes', 'bytes'))
  if not quota then return false, false end
  local share = ((others or 0) + (own or 0)) / quota
  return share >= 1, share >= 2
end
