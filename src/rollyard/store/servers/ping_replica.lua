-- Has a replica sync at once. Returns the end of its term, which that moves, or nothing if it is no longer listed.
-- keys: replicas
local replica = ARGV[1]
wake('ping.' .. replica)
return redis.call('ZSCORE', K.replicas, replica)
