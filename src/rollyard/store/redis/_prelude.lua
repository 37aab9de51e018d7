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
