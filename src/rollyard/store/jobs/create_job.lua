-- Creates a job from field and value pairs, unless it exists. Returns its digest, namespace and time of creation.
-- keys: job
if redis.call('EXISTS', K.job) == 0 then
  local seconds, microseconds = unpack(redis.call('TIME'))
  redis.call('HSET', K.job, 'created_us', string.format('%d%06d', seconds, microseconds), unpack(ARGV))
end
return redis.call('HMGET', K.job, 'digest', 'namespace', 'created_us')
