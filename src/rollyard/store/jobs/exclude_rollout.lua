-- Keeps a rollout out of training. The first reason stands. Exclusions are numbered, for snapshots.
-- keys: job exclusions
local number, reason = unpack(ARGV)
if redis.call('EXISTS', K.job) == 1 and redis.call('HEXISTS', K.exclusions, number) == 0 then
  redis.call('HSET', K.exclusions, number, redis.call('HINCRBY', K.job, 'excluded', 1) .. ' ' .. reason)
end
