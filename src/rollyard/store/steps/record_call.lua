-- Stores a pending call's steps. Returns 1, 0 if a retry has replaced the call, or -1 if the attempt is over.
-- keys: job rollouts data notes
-- include: rollouts/_state steps/_entries steps/_calls
local number, fence, name, entry, hashes, failed, fault, trainable, tokens, loads, version = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
local call, note = load_call(number, name)
if not call then return 0 end
if call.entry then return 1 end

call.entry, call.failed, call.trainable = append(number, rollout, entry), failed == '1' or nil, tonumber(trainable)
call.owner, call.held, call.faulted = nil, nil, fault ~= '' or nil
if call.failed then call.started = now_ms() end
count_pending(try, -1)
if not call.failed then
  try.calls, try.tokens, try.weights = (try.calls or 0) + 1, (try.tokens or 0) + tokens, try.weights or {}
  -- A version's number can come again after a rollback, but the count of loads cannot.
  try.weights[loads] = tonumber(version)
end
if hashes ~= '' then redis.call('ZADD', K.notes, 0, number .. '|known|' .. hashes) end
if fault ~= '' or call.caller then set_fault(number, try, name, fault) end
mark(try, call)
-- The rest are counter and amount pairs.
for i = 12, #ARGV, 2 do redis.call('HINCRBY', K.job, ARGV[i], ARGV[i + 1]) end
save_call(number, name, call, note)
save(number, rollout)
return 1
