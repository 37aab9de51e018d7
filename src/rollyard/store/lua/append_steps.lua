-- Appends an entry of steps to a live attempt. Returns 1, 0 for a repeat of `id`, or -1 if the attempt is over.
-- keys: rollouts data notes
local number, fence, id, entry = unpack(ARGV)
local rollout = live(number, fence)
if not rollout then return -1 end
if redis.call('ZADD', K.notes, 0, number .. '|id|' .. id) == 0 then return 0 end
append(number, rollout, entry)
save(number, rollout)
return 1
