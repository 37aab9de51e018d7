-- Keeps a file of a live attempt. Returns 1, 0 if the attempt has `limit` others, or -1 if it is over.
-- Returns `quota` if its namespace has no room.
-- keys: job rollouts data
-- include: rollouts/_state steps/_entries
local number, fence, name, content, limit = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
if refuse_at_ceiling(number, rollout) then return 'quota' end
try.artifacts = try.artifacts or {}
try.artifacts[name] = #content
local count = 0
for _ in pairs(try.artifacts) do count = count + 1 end
if count > tonumber(limit) then return 0 end
replace_field(K.data, number .. '.' .. #rollout.tries .. '.artifact.' .. name, content)
save(number, rollout)
return 1
