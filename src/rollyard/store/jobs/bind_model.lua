-- Binds one of a job's model names to a registry entry, unless it is bound. Returns all of the job's bindings, or
-- nothing if it has no such field: `jobs/bindings.py` says what that means.
-- keys: job
local name, full_name = ARGV[1], ARGV[2]
local text = redis.call('HGET', K.job, 'models')
if not text then return nil end
local bound = cjson.decode(text)
if bound[name] then return text end
bound[name] = full_name
text = cjson.encode(bound)
redis.call('HSET', K.job, 'models', text)
return text
