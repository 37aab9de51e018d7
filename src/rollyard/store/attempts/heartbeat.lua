-- Renews each number and fence. Returns the milliseconds to add to each one's timeout, or -1 if it is over.
-- keys: job rollouts leases_agent leases_verifier
-- include: rollouts/_state attempts/_presence
local term, stall = tonumber(ARGV[1]), tonumber(ARGV[2])
note_runner()
local now = now_ms()
local outage = setting('outage')
-- An outage that the reaper has yet to notice counts too.
local gap = now - setting('tick')
if gap > stall then outage = outage + gap end

local numbers = {}
for i = 3, #ARGV, 2 do append(numbers, ARGV[i]) end

local held, renewed, lease_end = {}, {agent = {}, verifier = {}}, digits(now + term)
for i, entry in ipairs(load_all(numbers)) do
  local try = live_try(entry.rollout, ARGV[2 + 2 * i])
  if try then
    append(renewed[try.stage], lease_end, entry.number)
    held[i] = (try.held or 0) + outage - try.outage
  else
    held[i] = -1
  end
end
for stage, leases in pairs(renewed) do
  if #leases > 0 then redis.call('ZADD', K['leases_' .. stage], 'GT', unpack(leases)) end
end
return held
