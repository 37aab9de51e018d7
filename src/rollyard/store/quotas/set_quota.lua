-- Tells a job its namespace's quota, where 0 is none, and what the namespace's other jobs hold.
-- keys: job
local quota, others_bytes = unpack(ARGV)
if redis.call('EXISTS', K.job) == 0 then return end
local was_reached = quota_reached()
if quota == '0' then
  redis.call('HDEL', K.job, 'quota', 'others_bytes')
else
  redis.call('HSET', K.job, 'quota', quota, 'others_bytes', others_bytes)
end
if was_reached and not quota_reached() then wake('work') end
