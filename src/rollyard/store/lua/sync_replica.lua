-- Says that a server replica is alive for another `term`, and forgets those that have gone quiet. Returns the time.
-- keys: replicas
local replica, term, now = ARGV[1], tonumber(ARGV[2]), now_ms()
redis.call('ZADD', K.replicas, now + term, replica)
redis.call('ZREMRANGEBYSCORE', K.replicas, 0, now)
return now
