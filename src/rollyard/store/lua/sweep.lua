-- Finalizes up to `limit` rollouts of a stopped job. Returns how many.
-- keys: all
local limit, swept = tonumber(ARGV[1]), 0
local state = redis.call('HGET', K.job, 'stopped')
if not state then return 0 end
for _, place in ipairs({'leases_', 'queue_', 'delayed_'}) do
  for _, stage in ipairs({'agent', 'verifier'}) do
    local popped = redis.call('ZPOPMIN', K[place .. stage], limit - swept)
    for i = 1, #popped, 2 do
      local number, rollout = popped[i], load(popped[i])
      if rollout.state == 'running' then revoke(number, rollout) end
      rollout.swept = true
      finalize(number, rollout, state)
      save(number, rollout)
      swept = swept + 1
    end
  end
end
announce()
return swept
