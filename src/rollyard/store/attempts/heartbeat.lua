-- Renews each number and fence. Returns the milliseconds to add to each one's timeout, or -1 if it is over.
-- keys: job rollouts leases_agent leases_verifier
-- include: rollouts/_state
local term, stall = tonumber(ARGV[1]), tonumber(ARGV[2])
local now = now_ms()
local outage = setting('outage')
-- An outage that the reaper has yet to notice counts too.
local gap = now - setting('tick')
if gap > stall then outage = outage + gap end

local held = {}
for i = 3, #ARGV, 2 do
  local rollout, try = live(ARGV[i], ARGV[i + 1])
  if rollout then
    redis.call('ZADD', K['leases_' .. rollout.stage], 'GT', now + term, ARGV[i])
    table.insert(held, (try.held or 0) + outage - try.outage)
  else
    table.insert(held, -1)
  end
end
return held
