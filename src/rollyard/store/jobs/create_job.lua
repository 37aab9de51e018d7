-- Creates a job from the field and value pairs after ARGV[1], unless it exists. Returns its digest, namespace and time
-- of creation. ARGV[1] is 1 if a team asks, who gets nothing for an id that `retire_id.lua` has marked.
-- keys: job retired
if redis.call('EXISTS', K.job) == 0 then
  if ARGV[1] == '1' then
    if redis.call('EXISTS', K.retired) == 1 then
      return {}
    end
    redis.call('HSET', K.job, 'by_team', 1)
  end
  local seconds, microseconds = unpack(redis.call('TIME'))
  redis.call('HSET', K.job, 'created_us', string.format('%d%06d', seconds, microseconds), unpack(ARGV, 2))
end
return redis.call('HMGET', K.job, 'digest', 'namespace', 'created_us')
