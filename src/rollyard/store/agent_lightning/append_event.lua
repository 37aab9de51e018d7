-- Adds a line to the events that the trainer has posted for a rollout. Returns 0 if they would pass `max_bytes`.
-- keys: job agent_lightning
local field, line, max_bytes = unpack(ARGV)
if redis.call('EXISTS', K.job) == 0 then return 1 end
local lines = (redis.call('HGET', K.agent_lightning, field) or '') .. line .. '\n'
if #lines > tonumber(max_bytes) then return 0 end
replace_field(K.agent_lightning, field, lines)
return 1
