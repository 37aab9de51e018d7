-- Notes that the rollouts from the first argument up to the second have been checked, and finishes those of them that
-- are kept. Each of those is its number and its state. Returns 1, or 0 if the job no longer waits for them.
-- keys: all
-- include: rollouts/_state rollouts/_transitions rescoring/_guard
if not awaits_copy(ARGV[1]) then return 0 end

local kept = {}
for i = 3, #ARGV, 2 do
  local number, current = ARGV[i], load(ARGV[i])
  -- No attempt starts before the check, but a rollout can be cancelled.
  if current and not current.sequence then
    start_group(ticket(current))
    redis.call('ZREM', K.queue_agent, number)
    local rollout = cjson.decode(ARGV[i + 1])
    append(kept, {number = number, rollout = rollout, reward = rollout.reward or ''})
  end
end
count_rewards(kept)
finalize_all(kept)
save_all(kept)
redis.call('HINCRBY', K.job, 'kept', #kept)
redis.call('HSET', K.job, 'checked', ARGV[2])
announce()
return 1
