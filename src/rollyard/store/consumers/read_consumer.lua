-- The time, a consumer's entry, and the job's fields that are asked for, at one instant.
-- keys: job consumers
return {now_ms(), redis.call('HGET', K.consumers, ARGV[1]), redis.call('HMGET', K.job, unpack(ARGV, 2))}
