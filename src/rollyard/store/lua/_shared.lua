-- Put in front of every script. `K` holds the keys that the script's own `-- keys:` line declares.
-- Only our own small state is decoded here. Rows, results and steps are passed through as bytes.

local FIRST_BACKOFF_MS, LONGEST_BACKOFF_MS = 500, 30000
local TOKEN_DIGITS = 16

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

local function load(number)
  local text = redis.call('HGET', K.rollouts, number)
  return text and cjson.decode(text)
end

local function save(number, rollout)
  local text = cjson.encode(rollout)
  redis.call('HSET', K.rollouts, number, text)
  return text
end

-- The rollout and its live attempt, or nothing if the attempt that `fence` names is over.
local function live(number, fence)
  local rollout = load(number)
  if rollout and rollout.state == 'running' and rollout.tries[#rollout.tries].fence == fence then
    return rollout, rollout.tries[#rollout.tries]
  end
end

-- What follows `topic` in each note under it.
local function notes(topic)
  local found = redis.call('ZRANGEBYLEX', K.notes, '[' .. topic .. '|', '(' .. topic .. '}')
  for i, note in ipairs(found) do found[i] = string.sub(note, #topic + 2) end
  return found
end

-- Counts steps against an attempt, or else returns the limit that leaves no room for them.
local function count_steps(try, count, max_steps, max_bytes)
  local steps = (try.steps or 0) + count
  if steps > tonumber(max_steps) then return 'steps' end
  if (try.bytes or 0) >= tonumber(max_bytes) then return 'bytes' end
  try.steps = steps
end

-- Returns the entry's number.
local function append(number, rollout, entry)
  local try = rollout.tries[#rollout.tries]
  try.entries, try.bytes = (try.entries or 0) + 1, (try.bytes or 0) + #entry
  redis.call('HSET', K.data, number .. '.' .. #rollout.tries .. '.' .. try.entries, entry)
  return try.entries
end

-- What stays of an archived group, so that adding it again is recognised: 6 bytes of its id's hash, then its first
-- rollout number, its position and the start of its digest. Other bits of the hash pick a field of `archived_ids`.
local ARCHIVED_GROUP, ARCHIVED_GROUP_BYTES = '>I5I5I4', 20

local function fingerprint(group_id)
  local hash = redis.sha1hex(group_id)
  return string.sub(hash, 1, 3), struct.pack('>I6', tonumber(string.sub(hash, 4, 15), 16))
end

local function running()
  return redis.call('ZCARD', K.leases_agent) + redis.call('ZCARD', K.leases_verifier)
end

-- Higher priority first, then in the order added. A retry keeps its place.
local function place(number, priority)
  return number - priority * 2 ^ 40
end

local function enqueue(number, rollout)
  redis.call('ZADD', K['queue_' .. rollout.stage], place(number, rollout.priority), number)
end

-- A group's member of `waiting`, where each split sorts as the queue does.
local function ticket(rollout)
  return string.format('%s|%04d|%012d|%d', rollout.split, 1000 - rollout.priority, rollout.group, rollout.size)
end

local function read_ticket(text)
  local split, rank, first, size = string.match(text, '(%x+)|(%d+)|(%d+)|(%d+)')
  return split, 1000 - rank, tonumber(first), tonumber(size)
end

-- Moves a group's rollouts to the queue, unless that was done before.
local function start_group(text)
  if redis.call('ZREM', K.waiting, text) == 0 then return end
  local split, priority, first, size = read_ticket(text)
  for number = first, first + size - 1 do redis.call('ZADD', K.queue_agent, place(number, priority), number) end
  redis.call('HINCRBY', K.job, 'waiting', -size)
  redis.call('HINCRBY', K.job, 'started.' .. split, 1)
end

local function advance_group(rollout)
  local group, size = rollout.group, rollout.size
  local label = rollout.split .. '|' .. group .. '|' .. size
  if size > 1 then
    if redis.call('HINCRBY', K.progress, group, 1) < size then
      if rollout.state == 'succeeded' and redis.call('HINCRBY', K.progress, 'ok.' .. group, 1) >= size / 2 then
        redis.call('ZADD', K.stragglers, 'NX', rollout.finished, label)
      end
      return
    end
    redis.call('HDEL', K.progress, group, 'ok.' .. group)
    redis.call('ZREM', K.stragglers, label)
  end
  redis.call('HINCRBY', K.job, 'complete.' .. rollout.split, 1)
  redis.call('XADD', K.complete, redis.call('HINCRBY', K.job, 'complete', 1) .. '-0', 'g', label, 'at', rollout.finished)
end

local function finalize(number, rollout, state)
  rollout.state = state
  rollout.finished = now_ms()
  rollout.sequence = redis.call('HINCRBY', K.job, 'finished', 1)
  redis.call('HINCRBY', K.job, state, 1)
  redis.call('XADD', K.finished, rollout.sequence .. '-0', 'n', number)
  advance_group(rollout)
end

-- Called once by each script that may have finished a rollout, or freed a place for one.
local function announce()
  if setting('closed') == 1 and setting('finished') == setting('total') then
    redis.call('HSETNX', K.job, 'finished_at', now_ms())
    wake('end')
  end
  wake('work')
end

-- Adds to an attempt's pending model calls. `model` is how long it has had any, so calls at once count once.
local function count_pending(try, change)
  local now = now_ms()
  if try.asked then try.model = (try.model or 0) + now - try.asked end
  try.pending = (try.pending or 0) + change
  try.asked = try.pending > 0 and now or nil
end

local function revoke(number, rollout)
  local try = rollout.tries[#rollout.tries]
  if try.asked then count_pending(try, -try.pending) end
  redis.call('ZREM', K.notes, 'lease|' .. string.sub(try.fence, -TOKEN_DIGITS) .. '|' .. number)
  try.ended, try.fence, try.outage, try.pending, try.faults, try.fault, try.held_until, try.waited = now_ms()
  redis.call('ZREM', K['leases_' .. rollout.stage], number)
  redis.call('ZREMRANGEBYLEX', K.notes, '[' .. number .. '|', '(' .. number .. '}')
end

-- Ends a rollout that is queued or running, and not in `waiting`.
local function cut_short(number, rollout, state)
  if rollout.state == 'running' then revoke(number, rollout) end
  redis.call('ZREM', K['queue_' .. rollout.stage], number)
  redis.call('ZREM', K['delayed_' .. rollout.stage], number)
  rollout.swept = true
  finalize(number, rollout, state)
  save(number, rollout)
end

-- `outcome` is passed, failed (the program's own fault), lost (anything else's) or released (nobody's).
local function end_attempt(number, rollout, outcome, ending, failure, reward)
  revoke(number, rollout)
  redis.call('HSET', K.data, number .. '.' .. #rollout.tries, ending)
  if failure ~= '' then redis.call('HSET', K.job, 'last_error', failure) end
  rollout.state = 'queued'
  if outcome == 'released' then
    enqueue(number, rollout)
  elseif outcome ~= 'passed' then
    local budget = outcome == 'lost' and 'lost' or rollout.stage
    local spent = (rollout['spent_' .. budget] or 0) + 1
    rollout['spent_' .. budget] = spent
    if spent >= setting('budget_' .. budget) then
      finalize(number, rollout, 'failed')
    else
      -- Spread out, so that a task which killed its pod does not meet the same neighbours again.
      local backoff = math.min(FIRST_BACKOFF_MS * 2 ^ (spent - 1) * (1 + math.random()), LONGEST_BACKOFF_MS)
      redis.call('ZADD', K['delayed_' .. rollout.stage], now_ms() + backoff, number)
    end
  elseif rollout.stage == 'agent' and setting('budget_verifier') > 0 then
    rollout.stage = 'verifier'
    enqueue(number, rollout)
  else
    if reward ~= '' then
      -- As text, since cjson would round it.
      rollout.reward = reward
      redis.call('HINCRBY', K.job, 'rewarded', 1)
      redis.call('HINCRBYFLOAT', K.job, 'reward_sum', reward)
    end
    finalize(number, rollout, 'succeeded')
  end
  save(number, rollout)
end
