-- Gives a job a namespace, unless it has one. Returns the one that it then has, or nothing if there is no such job.
-- keys: job
if redis.call('EXISTS', K.job) == 1 then
  redis.call('HSETNX', K.job, 'namespace', ARGV[1])
  return redis.call('HGET', K.job, 'namespace')
end
