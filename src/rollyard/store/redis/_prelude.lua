-- Put in front of every script. `K` holds the keys that the script's own `-- keys:` line declares.

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function setting(name)
  return tonumber(redis.call('HGET', K.job, name)) or 0
end

local function wake(topic)
  redis.call('PUBLISH', WAKE_CHANNEL, string.match(KEYS[1], '{(.-)}') .. ':' .. topic)
end
