-- What the gateway needs before a model call: the task's labels, and the hashes of what is stored already.
-- Returns nothing if the attempt is over.
-- keys: rollouts data notes
local number, fence = unpack(ARGV)
local rollout = live(number, fence)
if not rollout then return false end
return {redis.call('HGET', K.data, 'labels.' .. rollout.group), table.concat(notes(number .. '|known'))}
