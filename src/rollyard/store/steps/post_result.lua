-- Keeps a live attempt's result until its program exits. Returns 1, or -1 if the attempt is over.
-- Returns `quota` if its namespace has no room.
-- keys: job rollouts data
-- include: rollouts/_state steps/_entries
local number, fence, result = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
if refuse_at_ceiling(number, rollout) then return 'quota' end
replace_field(K.data, number .. '.' .. #rollout.tries .. '.result', result)
try.posted = true
save(number, rollout)
return 1
