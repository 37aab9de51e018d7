-- Stores a pending call's steps, adds `fields` to its note and `totals` to its attempt, and leaves
-- `to_keep` for the attempt's later calls.
-- Returns 1, 0 if a retry has replaced the call, or -1 if the attempt is over.
-- keys: job rollouts data notes
-- include: rollouts/_state steps/_entries steps/_calls
local number, fence, name, entry, hashes, fields = unpack(ARGV)
local totals, to_keep = cjson.decode(ARGV[7]), ARGV[8]
local rollout, try = live(number, fence)
if not rollout then return -1 end
local call, note = load_call(number, name)
if not call then return 0 end
if call.entry then return 1 end
if call.replaced then return 0 end

for field, value in pairs(cjson.decode(fields)) do call[field] = value end
call.entry = append_entry(number, rollout, entry)
call.owner = nil
call.ended = call.ended or now_ms()
count_pending(try, -1, call)
if not call.failed and not call.auxiliary then
  try.calls = (try.calls or 0) + 1
  try.tokens = (try.tokens or 0) + totals.tokens
  try.truncated = try.truncated or totals.truncated
  try.weights = try.weights or {}
  -- A version's number can come again after a rollback, but the count of loads cannot.
  for _, pair in ipairs(totals.versions) do
    local loads, version = unpack(pair)
    try.weights[loads] = math.min(version, try.weights[loads] or version)
  end
end
mark(try, call)
-- The rest are counter and amount pairs.
for i = 9, #ARGV, 2 do
  local counter = ARGV[i]
  redis.call('HINCRBY', K.job, counter, ARGV[i + 1])
  -- The first attempt that had such a call, for `summaries/fitness.py`.
  if counter == 'untrainable_calls' or string.find(counter, '^breaks%.') then
    redis.call('HSETNX', K.job, 'example.' .. counter, number .. ' ' .. #rollout.tries)
  end
end
local added = {call_note(number, name, call)}
if to_keep ~= '' then append(added, past_note(number, call.entry) .. '|' .. to_keep) end
if hashes ~= '' then append(added, number .. '|known|' .. hashes) end
redis.call('ZREM', K.notes, note)
add_notes(try, added)
save(number, rollout)
return 1
