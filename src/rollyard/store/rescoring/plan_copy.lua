-- Returns how many rollouts a rescoring has, how many it is to have, how many are unfinished, and its parallelism;
-- or nothing if it needs no more. The first call fixes the second number, since the old job may still be growing.
-- keys: job
-- include: rollouts/_state rollouts/_transitions
if redis.call('EXISTS', K.job) == 0 or setting('closed') == 1 then return {} end
redis.call('HSETNX', K.job, 'to_copy', ARGV[1])
-- Otherwise add_copies.lua closes it.
if setting('to_copy') == 0 then
  redis.call('HSET', K.job, 'closed', 1)
  announce()
  return {}
end
return {setting('total'), setting('to_copy'), setting('total') - setting('finished'), setting('parallelism')}
