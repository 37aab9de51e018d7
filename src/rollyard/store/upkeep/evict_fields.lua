-- Forgets archived fields of `data`, if the first argument is the hash of the job's secret.
-- keys: job data
if redis.sha1hex(redis.call('HGET', K.job, 'secret') or '') == ARGV[1] then remove_fields(K.data, {unpack(ARGV, 2)}) end
