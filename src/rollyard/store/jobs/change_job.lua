-- Sets field and value pairs, such as parallelism or closed, on a job that has not finished.
-- keys: job
-- include: rollouts/_state rollouts/_transitions
if redis.call('EXISTS', K.job) == 1 and setting('finished_at') == 0 then
  redis.call('HSET', K.job, unpack(ARGV))
  announce()
end
