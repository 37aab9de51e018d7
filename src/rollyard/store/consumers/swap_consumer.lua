-- Replaces a consumer's entry if it is still `old`; an empty one is none. Returns 1, or 0 if it had changed.
-- An entry begins with its split and how many of that split's groups may have started, or `-` for any number.
-- keys: job consumers
local name, old, new, split = unpack(ARGV)
if redis.call('EXISTS', K.job) == 0 or (redis.call('HGET', K.consumers, name) or '') ~= old then return 0 end
if new == '' then redis.call('HDEL', K.consumers, name) else redis.call('HSET', K.consumers, name, new) end

local allowed = math.huge
for _, entry in ipairs(redis.call('HVALS', K.consumers)) do
  allowed = math.min(allowed, tonumber(string.match(entry, '^' .. split .. ' (%d+)')) or allowed)
end
if allowed == math.huge then
  redis.call('HDEL', K.job, 'allowed.' .. split)
else
  redis.call('HSET', K.job, 'allowed.' .. split, allowed)
end
wake('work')
return 1
