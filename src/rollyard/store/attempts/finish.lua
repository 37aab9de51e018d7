-- Ends attempts as the server has judged them. Returns for each its rollout's new state, or 0 if it was not live.
-- keys: all
-- include: rollouts/_state rollouts/_transitions
local accepted = {}
for i = 1, #ARGV, 7 do
  local number, fence, ran_ms, outcome, ending, failure, reward = unpack(ARGV, i, i + 6)
  local rollout, try = live(number, fence)
  if rollout then
    try.ran = tonumber(ran_ms)
    end_attempt(number, rollout, outcome, ending, failure, reward)
  end
  table.insert(accepted, rollout and rollout.state or 0)
end
announce()
return accepted
