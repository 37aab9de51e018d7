-- A live attempt's call notes under `topic`; or -1 if the attempt is over.
-- keys: rollouts notes
-- include: rollouts/_state
local number, fence, topic = unpack(ARGV)
if not live(number, fence) then return -1 end
return notes(number .. '|' .. topic)
