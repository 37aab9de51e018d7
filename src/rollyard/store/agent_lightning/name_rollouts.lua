-- Keeps what the trainer calls its rollouts, as field and entry pairs. A known one stays as it is.
-- keys: job agent_lightning
if redis.call('EXISTS', K.job) == 0 then return end
for i = 1, #ARGV, 2 do
  if redis.call('HEXISTS', K.agent_lightning, ARGV[i]) == 0 then replace_field(K.agent_lightning, ARGV[i], ARGV[i + 1]) end
end
