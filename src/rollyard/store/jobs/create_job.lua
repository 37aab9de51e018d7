-- Creates a job from field and value pairs, unless it exists. Returns its digest and its time of creation.
-- keys: job
if redis.call('EXISTS', K.job) == 0 then
  local time = redis.call('TIME')
  redis.call('HSET', K.job, 'created_us', time[1] .. string.format('%06d', time[2]), unpack(ARGV))
end
return redis.call('HMGET', K.job, 'digest', 'created_us')
