-- Changes who is waiting for a call, provided that it is still `expected`:
--   leave   nobody; `detail` is the fault to hold against the attempt, if any
--   claim   the retry that `detail` names
--   doubt   we cannot tell, so it must not be trained on
--   drop    a retry takes the place of this failed or stranded call
-- Returns 1, 0 if the call was not as expected, or -1 if the attempt is over.
-- keys: job rollouts notes
-- include: rollouts/_state steps/_calls
local number, fence, name, action, expected, detail = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
local call, note = load_call(number, name)
if not call then return 0 end
if action == 'claim' and call.caller == detail then return 1 end
if (call.caller or '') ~= expected then return 0 end

if action == 'drop' then
  if call.entry and not call.failed then return 0 end
  if not call.entry then count_pending(try, -1) end
  redis.call('ZREM', K.notes, note)
else
  if action == 'leave' then
    call.caller = nil
    if not call.entry then
      local now = now_ms()
      -- A runner stops an agent before it reports the timeout, so the wait is kept for the judge.
      try.waited = math.max(try.waited or 0, now - call.started - (try.held or 0) + (call.held or 0))
      if detail == '' and (try.held_until or 0) > now then detail = 'the agent gave up on a call during a weight update' end
    end
    if detail ~= '' then set_fault(number, try, name, detail) end
  elseif action == 'claim' then
    call.caller = detail
    if call.entry and not call.faulted then set_fault(number, try, name, '') end
  else
    call.doubted = true
  end
  mark(try, call)
  save_call(number, name, call, note)
end
save(number, rollout)
return 1
