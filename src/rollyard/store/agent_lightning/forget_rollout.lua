-- Drops a field that `name_rollouts.lua` stored.
-- keys: job agent_lightning
if redis.call('EXISTS', K.job) == 1 then remove_fields(K.agent_lightning, {ARGV[1]}) end
