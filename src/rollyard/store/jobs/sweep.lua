-- Finalizes up to `limit` rollouts of a stopped job. Returns how many, and their state.
-- keys: all
-- include: rollouts/_state rollouts/_transitions
local limit = tonumber(ARGV[1])
local swept = 0
local state = redis.call('HGET', K.job, 'stopped')
if not state then return {0, 'cancelled'} end
for _, group in ipairs(redis.call('ZRANGE', K.waiting, 0, limit)) do
  if redis.call('ZCARD', K.queue_agent) >= limit then break end
  start_group(group)
end
for _, kind in ipairs({'leases_', 'queue_', 'delayed_'}) do
  for _, stage in ipairs({'agent', 'verifier'}) do
    local popped = redis.call('ZPOPMIN', K[kind .. stage], limit - swept)
    for i = 1, #popped, 2 do
      cut_short(popped[i], load(popped[i]), state)
      swept = swept + 1
    end
  end
end
announce()
return {swept, state}
