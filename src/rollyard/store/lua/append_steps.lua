-- Appends an entry of steps to a live attempt. Returns 1, 0 for a repeat of `id`, or -1 if the attempt is over.
-- keys: job rollouts data notes
local number, fence, id, entry, hashes, call, fault = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
if redis.call('ZADD', K.notes, 0, number .. '|id|' .. id) == 0 then return 0 end

try.entries = (try.entries or 0) + 1
redis.call('HSET', K.data, number .. '.' .. #rollout.tries .. '.' .. try.entries, entry)
if hashes ~= '' then redis.call('ZADD', K.notes, 0, number .. '|known|' .. hashes) end

-- A call that the model server failed stands against the attempt until the same call has succeeded.
if fault ~= '' then
  try.faults = (try.faults or 0) + redis.call('ZADD', K.notes, 0, number .. '|fault|' .. call)
  try.fault = fault
elseif try.faults then
  try.faults = try.faults - redis.call('ZREM', K.notes, number .. '|fault|' .. call)
  if try.faults == 0 then try.faults, try.fault = nil, nil end
end

-- The rest are counter and amount pairs.
for i = 8, #ARGV, 2 do redis.call('HINCRBY', K.job, ARGV[i], ARGV[i + 1]) end
save(number, rollout)
return 1
