-- A job's fields and the sizes of its queues at one instant, so that the counts add up.
-- keys: all
local sizes = {}
for _, stage in ipairs({'agent', 'verifier'}) do
  table.insert(sizes, redis.call('ZCARD', K['queue_' .. stage]) + redis.call('ZCARD', K['delayed_' .. stage]))
  table.insert(sizes, redis.call('ZCARD', K['leases_' .. stage]))
end
sizes[1] = sizes[1] + setting('waiting')
-- The operator's count may be a moment old, so it can be more than the attempts that are live.
for i, stage in ipairs({'agent', 'verifier'}) do
  table.insert(sizes, math.min(setting('no_room.' .. stage), sizes[2 * i]))
end
-- Each consumer's name and entry, and how many groups of its split have not started.
local consumers = {}
local entries = redis.call('HGETALL', K.consumers)
for i = 1, #entries, 2 do
  local split = string.match(entries[i + 1], '^%x+')
  local waiting = redis.call('ZLEXCOUNT', K.waiting, '[' .. split .. '|', '(' .. split .. '}')
  table.insert(consumers, {entries[i], entries[i + 1], waiting})
end
-- Leases that never expire: their runner sends no heartbeats.
local lasting = redis.call('ZCOUNT', K.leases_agent, 'inf', 'inf') + redis.call('ZCOUNT', K.leases_verifier, 'inf', 'inf')
return {redis.call('HGETALL', K.job), sizes, consumers, lasting, now_ms()}
