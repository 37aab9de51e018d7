-- Returns the task's labels, and what was kept of the calls after `last_entry`; or -1 if the attempt is over.
-- keys: rollouts data notes
-- include: rollouts/_state steps/_entries steps/_calls
local number, fence = unpack(ARGV)
local last_entry = tonumber(ARGV[3])
local rollout = live(number, fence)
if not rollout then return -1 end

return {redis.call('HGET', K.data, 'labels.' .. rollout.group), past_notes(number, last_entry)}
