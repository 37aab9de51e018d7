-- Says that a server replica is alive for another `term`, and which weight updates it has no calls in flight for.
-- Forgets replicas that have gone quiet. Returns the time, and the state of every model's weights.
-- keys: replicas drained weights
local replica, term, updates, now = ARGV[1], tonumber(ARGV[2]), ARGV[3], now_ms()
redis.call('ZADD', K.replicas, now + term, replica)
redis.call('HSET', K.drained, replica, updates)
for _, quiet in ipairs(redis.call('ZRANGEBYSCORE', K.replicas, 0, now)) do
  redis.call('ZREM', K.replicas, quiet)
  redis.call('HDEL', K.drained, quiet)
end
if updates ~= '' then wake('drained') end
return {now, redis.call('HGETALL', K.weights)}
