-- Renews each number and fence. Returns the milliseconds to add to each one's timeout, or -1 if it is over.
-- keys: job rollouts leases_agent leases_verifier
-- include: rollouts/_state
local term, now, held = tonumber(ARGV[1]), now_ms(), {}
local gap = now - setting('tick')
-- An outage that the reaper has yet to notice counts too.
local outage = setting('outage') + (gap > term / 3 and gap or 0)
for i = 2, #ARGV, 2 do
  local rollout, try = live(ARGV[i], ARGV[i + 1])
  if rollout then redis.call('ZADD', K['leases_' .. rollout.stage], 'GT', now + term, ARGV[i]) end
  table.insert(held, rollout and (try.held or 0) + outage - try.outage or -1)
end
return held
