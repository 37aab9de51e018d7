-- Flags a job as stopped; sweep.lua then gives its unfinished rollouts `state`. The first stop stands.
-- keys: job
local state, message = unpack(ARGV)
if redis.call('EXISTS', K.job) == 1 and setting('finished_at') == 0 then
  if redis.call('HSETNX', K.job, 'stopped', state) == 1 then
    redis.call('HSET', K.job, 'closed', 1, 'stop_message', message)
  end
end
