-- The length of each named field of `data`.
-- keys: data
local lengths = {}
for i, name in ipairs(ARGV) do lengths[i] = redis.call('HSTRLEN', K.data, name) end
return lengths
