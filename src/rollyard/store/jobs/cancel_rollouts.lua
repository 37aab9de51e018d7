-- Cancels those of the numbered rollouts that have not finished, and returns how many.
-- The first argument is 1 if they are stragglers.
-- keys: all
-- include: rollouts/_state rollouts/_transitions
local are_stragglers = ARGV[1] == '1'
local cancelled = 0
for i = 2, #ARGV do
  local rollout = load(ARGV[i])
  if rollout and not rollout.sequence then
    start_group(ticket(rollout))
    if are_stragglers then rollout.straggler = true end
    cut_short(ARGV[i], rollout, 'cancelled')
    cancelled = cancelled + 1
  end
end
announce()
return cancelled
