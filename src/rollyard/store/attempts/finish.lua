-- Ends attempts as the server has judged them. Returns for each its rollout's new state, or 0 if it was not live.
-- keys: all
-- include: rollouts/_state rollouts/_transitions

-- Counts a stage's attempts that end alike in a row, until one has had a fair run. See `attempts/alarms.py`.
local function count_alarm(stage, cause, text)
  local counted = redis.call('HGET', K.job, 'alarm_cause.' .. stage)
  if cause == '' or counted == 'fair' then return end
  if cause == counted then
    redis.call('HINCRBY', K.job, 'alarm_count.' .. stage, 1)
  elseif cause == 'fair' then
    redis.call('HSET', K.job, 'alarm_cause.' .. stage, cause)
    redis.call('HDEL', K.job, 'alarm.' .. stage, 'alarm_count.' .. stage)
  else
    redis.call('HSET', K.job, 'alarm_cause.' .. stage, cause, 'alarm.' .. stage, text, 'alarm_count.' .. stage, 1)
  end
end

local accepted = {}
for i = 1, #ARGV, 9 do
  local number, fence, ran_ms = unpack(ARGV, i, i + 2)
  local outcome, ending, failure, reward = unpack(ARGV, i + 3, i + 6)
  local alarm_cause, alarm_text = unpack(ARGV, i + 7, i + 8)
  local rollout, try = live(number, fence)
  if rollout then
    try.ran = tonumber(ran_ms)
    count_alarm(rollout.stage, alarm_cause, alarm_text)
    end_attempt(number, rollout, outcome, ending, failure, reward)
    table.insert(accepted, rollout.state)
  else
    table.insert(accepted, 0)
  end
end
announce()
return accepted
