-- Sets a field of a job that exists, also when Redis is full.
-- keys: job
if redis.call('EXISTS', K.job) == 1 then redis.call('HSET', K.job, unpack(ARGV)) end
