-- Ends attempts as the server has judged them. Returns for each its rollout's new state, or 0 if it was not live.
-- keys: all
-- include: rollouts/_state rollouts/_transitions

-- Counts a stage's attempts that end alike in a row, until one has had a fair run. See `attempts/alarms.py`.
local function count_alarm(stage, action, cause, text)
  if action == 'skip' or setting('had_fair_run.' .. stage) == 1 then return end
  if action == 'end' then
    redis.call('HSET', K.job, 'had_fair_run.' .. stage, 1)
    redis.call('HDEL', K.job, 'alarm.' .. stage, 'alarm_cause.' .. stage, 'alarm_count.' .. stage)
  elseif cause == redis.call('HGET', K.job, 'alarm_cause.' .. stage) then
    redis.call('HINCRBY', K.job, 'alarm_count.' .. stage, 1)
  else
    redis.call('HSET', K.job, 'alarm.' .. stage, text, 'alarm_cause.' .. stage, cause, 'alarm_count.' .. stage, 1)
  end
end

local accepted = {}
for i = 1, #ARGV, 10 do
  local number, fence, ran_ms = unpack(ARGV, i, i + 2)
  local outcome, ending, failure, reward = unpack(ARGV, i + 3, i + 6)
  local rollout, try = live(number, fence)
  if rollout then
    try.ran = tonumber(ran_ms)
    count_alarm(rollout.stage, unpack(ARGV, i + 7, i + 9))
    end_attempt(number, rollout, outcome, ending, failure, reward)
    table.insert(accepted, rollout.state)
  else
    table.insert(accepted, 0)
  end
end
announce()
return accepted
