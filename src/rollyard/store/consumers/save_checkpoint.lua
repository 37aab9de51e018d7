-- Keeps a copy of a consumer's ledger under a name. Returns 0 if the job is gone.
-- keys: job checkpoints
if redis.call('EXISTS', K.job) == 0 then return 0 end
redis.call('HSET', K.checkpoints, ARGV[1], ARGV[2])
return 1
