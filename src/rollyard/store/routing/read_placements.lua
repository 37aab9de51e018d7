-- Returns the count of writes, how many attempts of `stage` are running, and those of them that share a group with the
-- given rollouts: for each its group, number, fence, endpoint for this model, and whether it has had a reply from it.
-- Last come the job's loads.
-- keys: job rollouts leases_agent leases_verifier
-- include: rollouts/_state
local stage, auxiliary = ARGV[1], ARGV[2]
-- A larger group counts as several, which bounds the cost of a read.
local LARGEST_GROUP = 64

local seen, samples = {}, {}
local function add_group(first, last)
  for number = first, last do
    seen[number] = true
    local rollout = load(number)
    if rollout and rollout.state == 'running' and rollout.stage == stage then
      local try = rollout.tries[#rollout.tries]
      local endpoint = try.endpoints and try.endpoints[auxiliary] or ''
      table.insert(samples, {first, number, try.fence, endpoint, auxiliary == '' and try.calls ~= nil})
    end
  end
end

for i = 3, #ARGV do
  local number = tonumber(ARGV[i])
  local rollout = not seen[number] and load(number)
  if rollout then
    local first = number - (number - rollout.group) % LARGEST_GROUP
    add_group(first, math.min(first + LARGEST_GROUP, rollout.group + rollout.size) - 1)
  end
end
local loads = redis.call('HGET', K.job, 'loads') or '{}'
return {setting('placements'), redis.call('ZCARD', K['leases_' .. stage]), cjson.encode(samples), loads}
