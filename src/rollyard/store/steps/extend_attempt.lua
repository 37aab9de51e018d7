-- Stops a live attempt's clock from now until `ahead` ms from now; 0 gives back what was not used.
-- Calls that are held together count once. Returns 1, or -1 if the attempt is over.
-- keys: rollouts
-- include: rollouts/_state
local number, fence, ahead = ARGV[1], ARGV[2], tonumber(ARGV[3])
local rollout, try = live(number, fence)
if not rollout then return -1 end
local now = now_ms()
try.held = (try.held or 0) + now + ahead - math.max(try.held_until or 0, now)
try.held_until = now + ahead
save(number, rollout)
return 1
