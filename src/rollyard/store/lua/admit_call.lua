-- Notes a model call as pending. Returns the task's labels and the hashes of what is stored already, or -1 if the
-- attempt is over.
-- keys: rollouts data notes
local number, fence, name, owner, caller = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
if not load_call(number, name) then
  save_call(number, name, {owner = owner, started = now_ms(), held = try.held, caller = caller})
  try.pending = (try.pending or 0) + 1
  save(number, rollout)
end
return {redis.call('HGET', K.data, 'labels.' .. rollout.group), table.concat(notes(number .. '|known'))}
