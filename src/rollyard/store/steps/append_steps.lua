-- Appends an entry of `count` steps to a live attempt.
-- Returns 1, 0 for a repeat of `id`, the limit that is in the way, or -1 if the attempt is over.
-- keys: job rollouts data notes
-- include: rollouts/_state steps/_entries
local number, fence, id, entry, count, max_steps, max_bytes = unpack(ARGV)
local rollout, try = live(number, fence)
if not rollout then return -1 end
local note = number .. '|id|' .. id
if redis.call('ZSCORE', K.notes, note) then return 0 end
if refuse_at_ceiling(number, rollout) then return 'quota' end
local limit = count_steps(try, count, max_steps, max_bytes)
if limit then return limit end
add_notes(try, {note})
append_entry(number, rollout, entry)
save(number, rollout)
return 1
