-- A job's fields and the sizes of its queues at one instant, so that the counts add up.
-- keys: all
local sizes = {}
for _, stage in ipairs({'agent', 'verifier'}) do
  table.insert(sizes, redis.call('ZCARD', K['queue_' .. stage]) + redis.call('ZCARD', K['delayed_' .. stage]))
  table.insert(sizes, redis.call('ZCARD', K['leases_' .. stage]))
end
sizes[1] = sizes[1] + setting('waiting')
return {redis.call('HGETALL', K.job), sizes, redis.call('HGETALL', K.consumers)}
