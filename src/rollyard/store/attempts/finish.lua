-- Ends attempts as the server has judged them. Each comes as its number; its fence, outcome, action for the alarm,
-- milliseconds run and reward, in one line; its ending; its failure; and its alarm's cause and text.
-- Returns for each its rollout's new state, or 0 if it was not live.
-- keys: job rollouts data notes finished complete progress stragglers queue_agent queue_verifier delayed_agent delayed_verifier leases_agent leases_verifier
-- include: rollouts/_state rollouts/_transitions

-- Counts a stage's attempts that end alike in a row, until one has had a fair run. See `attempts/alarms.py`.
local had_fair_run = {}
local function count_alarm(stage, action, cause, text)
  had_fair_run[stage] = had_fair_run[stage] or setting('had_fair_run.' .. stage) == 1
  if action == 'skip' or had_fair_run[stage] then return end
  if action == 'end' then
    redis.call('HSET', K.job, 'had_fair_run.' .. stage, 1)
    redis.call('HDEL', K.job, 'alarm.' .. stage, 'alarm_cause.' .. stage, 'alarm_count.' .. stage)
  elseif cause == redis.call('HGET', K.job, 'alarm_cause.' .. stage) then
    redis.call('HINCRBY', K.job, 'alarm_count.' .. stage, 1)
  else
    redis.call('HSET', K.job, 'alarm.' .. stage, text, 'alarm_cause.' .. stage, cause, 'alarm_count.' .. stage, 1)
  end
end

local EACH = 6
local numbers = {}
for i = 1, #ARGV, EACH do append(numbers, ARGV[i]) end

local ended, states = {}, {}
for i, entry in ipairs(load_all(numbers)) do
  local line, ending, failure, cause, text = unpack(ARGV, (i - 1) * EACH + 2, i * EACH)
  local fence, outcome, action, ran_ms, reward = string.match(line, '(%S+) (%S+) (%S+) (%S*) (%S*)')
  local try = live_try(entry.rollout, fence)
  if try then
    try.ran = tonumber(ran_ms)
    count_alarm(try.stage, action, cause, text)
    append(ended, {
      number = entry.number, rollout = entry.rollout, outcome = outcome, ending = ending, failure = failure,
      reward = reward, position = i,
    })
  end
  states[i] = 0
end
end_attempts(ended)
announce()
for _, entry in ipairs(ended) do states[entry.position] = entry.rollout.state end
return states
