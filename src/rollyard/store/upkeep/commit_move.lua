-- Makes a written segment part of its job, unless another replica has.
-- keys: job segments
local plan, last, segment = unpack(ARGV)
if redis.call('HGET', K.job, 'plan') == plan then
  redis.call('ZADD', K.segments, last, segment)
  redis.call('HSET', K.job, 'archived', last)
  redis.call('HDEL', K.job, 'plan', 'mover', 'mover_until')
end
