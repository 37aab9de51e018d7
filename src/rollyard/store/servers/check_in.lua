-- Says that a process does the given duties for another `term`, and no others. Forgets those that have gone quiet.
-- An entry is a duty, a space and a process. `dead` is a process to forget at once. Returns every entry.
-- keys: duties
local process, dead, term = ARGV[1], ARGV[2], tonumber(ARGV[3])
local now = now_ms()
local own = {}
local changes = 0
for i = 4, #ARGV do
  local entry = ARGV[i] .. ' ' .. process
  own[entry] = true
  changes = changes + redis.call('ZADD', K.duties, now + term, entry)
end
changes = changes + redis.call('ZREMRANGEBYSCORE', K.duties, 0, now)

local entries = {}
for _, entry in ipairs(redis.call('ZRANGE', K.duties, 0, -1)) do
  local holder = string.match(entry, ' (.+)')
  if holder == dead or (holder == process and not own[entry]) then
    changes = changes + redis.call('ZREM', K.duties, entry)
  else
    table.insert(entries, entry)
  end
end
if changes > 0 then wake('shares') end
return entries
