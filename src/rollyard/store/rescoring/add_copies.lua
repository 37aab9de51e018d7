-- Adds whole groups of copied rollouts from the given number on, and closes the job after the last.
-- Each rollout is its state, its group's id and why it is excluded, after a `+` if it is. None goes to an agent.
-- Returns 1, or 0 if the job no longer waits for them.
-- keys: all
-- include: rollouts/_state rollouts/_transitions rescoring/_guard
if not awaits_copy(ARGV[1]) then return 0 end

local function add_group(rollout, group_id)
  -- The job takes no tasks, so there is none to compare a digest with.
  redis.call('HSET', K.group_ids, group_id, rollout.group .. ' ' .. rollout.position .. ' 0')
  redis.call('HINCRBY', K.job, 'groups', 1)
  if redis.call('HINCRBY', K.job, 'started.' .. rollout.split, 1) == 1 then redis.call('HINCRBY', K.job, 'splits', 1) end
end

for i = 2, #ARGV, 3 do
  local rollout, group_id, excluded = cjson.decode(ARGV[i]), ARGV[i + 1], ARGV[i + 2]
  local number = redis.call('HINCRBY', K.job, 'total', 1) - 1
  count_bytes(ROLLOUT_BYTES)
  rollout.added = now_ms()
  if number == rollout.group then add_group(rollout, group_id) end
  if excluded ~= '' then
    redis.call('HSET', K.exclusions, number, redis.call('HINCRBY', K.job, 'excluded', 1) .. ' ' .. string.sub(excluded, 2))
  end
  if rollout.state == 'queued' then enqueue(number, rollout) else finalize(number, rollout, rollout.state) end
  save(number, rollout)
end
if setting('total') >= setting('to_copy') then redis.call('HSET', K.job, 'closed', 1) end
announce()
return 1
