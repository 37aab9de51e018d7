-- Postpones rollouts whose image cannot be pulled, or fails them if `delay` is empty.
-- Each comes as its number and the state that it must be in, `queued` or `running`. Returns how many failed.
-- keys: all
-- include: rollouts/_state rollouts/_transitions
local delay, ending, failure = tonumber(ARGV[1]), ARGV[2], ARGV[3]
if redis.call('HEXISTS', K.job, 'stopped') == 1 then return 0 end

local function postpone(number, rollout)
  if rollout.state == 'running' then end_attempt(number, rollout, 'released', ending, '', '') end
  -- A group that has not started is left to wait, since starting it would spend its consumers' allowance.
  if redis.call('ZREM', K['queue_' .. rollout.stage], number) == 1 then
    redis.call('ZADD', K['delayed_' .. rollout.stage], now_ms() + delay, number)
  end
end

local function fail(number, rollout)
  if rollout.state == 'queued' then
    start_group(ticket(rollout))
    redis.call('ZREM', K.queue_agent, number)
    redis.call('ZREM', K.delayed_agent, number)
    -- A rollout's error is kept with its last attempt, so it is given one.
    rollout.tries = rollout.tries or {}
    table.insert(rollout.tries, {stage = 'agent', fence = '', started = now_ms()})
  end
  end_attempt(number, rollout, 'unrunnable', ending, failure, '')
end

-- A rollout that may yet be kept from another job needs no image.
local checked = tonumber(redis.call('HGET', K.job, 'checked')) or math.huge
local failed = 0
for i = 4, #ARGV, 2 do
  local number, rollout = ARGV[i], load(ARGV[i])
  -- A queued verifier may need another image, or none.
  if rollout and tonumber(number) < checked and rollout.state == ARGV[i + 1] and (rollout.state == 'running' or rollout.stage == 'agent') then
    if delay then
      postpone(number, rollout)
    else
      fail(number, rollout)
      failed = failed + 1
    end
  end
end
announce()
return failed
