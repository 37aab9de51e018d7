-- Notes a model call as pending, within the job's caps on calls and sampled tokens (0 is none) and the limits on steps.
-- Returns the task's labels, the hashes of what is stored already, the tokens used, the count of calls, what was kept of
-- the calls after `last_entry`, and the attempt's endpoint; or the cap that was reached; or -1 if the attempt is over.
-- keys: job rollouts data notes
-- include: rollouts/_state steps/_entries steps/_calls
local number, fence, name, fields = unpack(ARGV)
local max_calls, max_tokens = tonumber(ARGV[5]), tonumber(ARGV[6])
local max_steps, max_bytes = ARGV[7], ARGV[8]
local last_entry = tonumber(ARGV[9])
local rollout, try = live(number, fence)
if not rollout then return -1 end

local function own_calls()
  return (try.calls or 0) + (try.pending or 0) - (try.pending_auxiliary or 0)
end

local function cap_reached()
  if max_calls > 0 and own_calls() >= max_calls then return 'maxCalls' end
  if max_tokens > 0 and (try.tokens or 0) >= max_tokens then return 'maxTokens' end
end

local call = cjson.decode(fields)
if not load_call(number, name) then
  if refuse_at_ceiling(number, rollout) then return 'quota' end
  local cap = cap_reached() or count_steps(try, 1, max_steps, max_bytes)
  if cap then
    try.capped = true
    save(number, rollout)
    return cap
  end
  call.started = now_ms()
  save_call(number, name, call)
  count_pending(try, 1, call)
  save(number, rollout)
end
local labels = redis.call('HGET', K.data, 'labels.' .. rollout.group)
local earlier_calls = call.auxiliary and try.steps - 1 or own_calls() - 1
local endpoint = try.endpoints and try.endpoints[call.auxiliary or ''] or ''
-- The hashes are only searched, so each note's topic can stay: cutting it off would cost a string for every entry.
local known = table.concat(redis.call('ZRANGEBYLEX', K.notes, '[' .. number .. '|known|', '(' .. number .. '|known}'))
return {labels, known, try.tokens or 0, earlier_calls, past_notes(number, last_entry), endpoint}
