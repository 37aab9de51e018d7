-- Changes who is waiting for a call, provided that it is still `expected`:
--   leave     nobody; `detail` says how the caller left
--   claim     the retry that `detail` names, which has just begun to wait
--   doubt     we cannot tell, so it must not be trained on
--   replace   nobody, since a retry takes the place of this failed or stranded call
--   in_stream still the same caller, who gets an overflow as an event of a stream that has begun
-- Returns 1, 0 if the call was not as expected, or -1 if the attempt is over.
-- keys: job rollouts notes
-- include: rollouts/_state steps/_calls
local number, fence, name, action, expected, detail = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
local call, note = load_call(number, name)
if not call or call.replaced then return 0 end
if action == 'claim' and call.caller == detail then return 1 end
if (call.caller or '') ~= expected then return 0 end

if action == 'leave' then
  call.caller = nil
  call.left = detail
  call.ended = now_ms()
elseif action == 'claim' then
  call.caller = detail
  call.left = nil
  call.retry = true
  call.started = now_ms()
  if call.entry then call.ended = call.started else call.ended = nil end
elseif action == 'replace' then
  if call.entry and not call.failed then return 0 end
  if not call.entry then count_pending(try, -1, call) end
  call.replaced = true
elseif action == 'in_stream' then
  call.overflowed_in_stream = true
else
  call.doubted = true
end
mark(try, call)
save_call(number, name, call, note)
save(number, rollout)
return 1
