-- Applies the configured models, as name and entry pairs. Only what differs from the last configuration is written,
-- so a restart keeps changes that were made at run time.
-- keys: models seeded
local configured = {}
for i = 1, #ARGV, 2 do
  configured[ARGV[i]] = true
  if redis.call('HGET', K.seeded, ARGV[i]) ~= ARGV[i + 1] then
    redis.call('HSET', K.seeded, ARGV[i], ARGV[i + 1])
    redis.call('HSET', K.models, ARGV[i], ARGV[i + 1])
  end
end
for _, name in ipairs(redis.call('HKEYS', K.seeded)) do
  if not configured[name] then
    if redis.call('HGET', K.models, name) == redis.call('HGET', K.seeded, name) then
      redis.call('HDEL', K.models, name)
    end
    redis.call('HDEL', K.seeded, name)
  end
end
