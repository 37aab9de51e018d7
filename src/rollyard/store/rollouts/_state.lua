-- Loading and saving a rollout's state, whose fields `rollouts/state.py` defines.
-- Only that small state is ever decoded in a script. Rows, results and steps are passed through as bytes.

local function load(number)
  local text = redis.call('HGET', K.rollouts, number)
  return text and cjson.decode(text)
end

local function save(number, rollout)
  local text = cjson.encode(rollout)
  redis.call('HSET', K.rollouts, number, text)
  return text
end

-- An entry is a rollout's `number` and its state, as `rollout`. That is false if there is no such rollout.
local function load_all(numbers)
  if #numbers == 0 then return {} end
  local entries = {}
  for i, text in ipairs(redis.call('HMGET', K.rollouts, unpack(numbers))) do
    entries[i] = {number = numbers[i], rollout = text and cjson.decode(text)}
  end
  return entries
end

-- Returns each one's number and text, in one list.
local function save_all(entries)
  local saved = {}
  for _, entry in ipairs(entries) do append(saved, entry.number, cjson.encode(entry.rollout)) end
  call_with_all('HSET', K.rollouts, saved)
  return saved
end

-- The attempt that `fence` names, or nothing if it is over.
local function live_try(rollout, fence)
  if rollout and rollout.state == 'running' and rollout.tries[#rollout.tries].fence == fence then
    return rollout.tries[#rollout.tries]
  end
end

-- The rollout and its live attempt, or nothing if the attempt that `fence` names is over.
local function live(number, fence)
  local rollout = load(number)
  local try = live_try(rollout, fence)
  if try then return rollout, try end
end

-- What follows `topic` in each note under it.
local function notes(topic)
  local found = redis.call('ZRANGEBYLEX', K.notes, '[' .. topic .. '|', '(' .. topic .. '}')
  for i, note in ipairs(found) do found[i] = string.sub(note, #topic + 2) end
  return found
end

-- Adds to an attempt's pending model calls. `model` is how long it has had any, so calls at once count once.
local function count_pending(try, change, call)
  local now = now_ms()
  if try.asked then try.model = (try.model or 0) + now - try.asked end
  try.pending = (try.pending or 0) + change
  if call and call.auxiliary then try.pending_auxiliary = (try.pending_auxiliary or 0) + change end
  if try.pending > 0 then try.asked = now else try.asked = nil end
end

-- A job's `loads` count its live attempts on each endpoint, as JSON: see `routing/place.lua`.
local function change_loads(removed, added)
  local loads = cjson.decode(redis.call('HGET', K.job, 'loads') or '{}')
  for _, endpoint in pairs(added) do loads[endpoint] = (loads[endpoint] or 0) + 1 end
  for _, endpoint in pairs(removed) do
    local left = (loads[endpoint] or 0) - 1
    loads[endpoint] = left > 0 and left or nil
  end
  redis.call('HSET', K.job, 'loads', cjson.encode(loads))
end
