-- Ends attempts as the server has judged them. Returns 1 for each that was live, and 0 for each that was not.
-- keys: all
local accepted = {}
for i = 1, #ARGV, 7 do
  local number, fence, ran_ms, outcome, ending, failure, reward = unpack(ARGV, i, i + 6)
  local rollout, try = live(number, fence)
  if rollout then
    try.ran = tonumber(ran_ms)
    end_attempt(number, rollout, outcome, ending, failure, reward)
  end
  table.insert(accepted, rollout and 1 or 0)
end
announce()
return accepted
