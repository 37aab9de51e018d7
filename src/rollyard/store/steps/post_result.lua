-- Keeps a live attempt's result until its program exits. Returns 1, or -1 if the attempt is over.
-- keys: rollouts data
-- include: rollouts/_state
local number, fence, result = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
redis.call('HSET', K.data, number .. '.' .. #rollout.tries .. '.result', result)
try.posted = true
save(number, rollout)
return 1
