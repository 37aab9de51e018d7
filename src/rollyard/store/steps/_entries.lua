-- Adding entries of steps to a live attempt.

-- Whether the attempt's namespace has no room for a write. The judge then finds that the attempt had no fair run.
local function refuse_at_ceiling(number, rollout)
  local _, at_ceiling = quota_reached()
  if not at_ceiling then return false end
  rollout.tries[#rollout.tries].over_quota = true
  save(number, rollout)
  return true
end

-- Adds notes that last as long as the attempt. They count for the quota until `revoke_all` drops them.
local function add_notes(try, members)
  local scored, bytes = {}, 0
  for _, member in ipairs(members) do
    append(scored, '0', member)
    bytes = bytes + FIELD_BYTES + #member
  end
  redis.call('ZADD', K.notes, unpack(scored))
  try.note_bytes = (try.note_bytes or 0) + bytes
  count_bytes(bytes)
end

-- Counts steps against an attempt, or else returns the limit that leaves no room for them.
local function count_steps(try, count, max_steps, max_bytes)
  local steps = (try.steps or 0) + count
  if steps > tonumber(max_steps) then return 'steps' end
  if (try.bytes or 0) >= tonumber(max_bytes) then return 'bytes' end
  try.steps = steps
end

-- Returns the entry's number.
local function append_entry(number, rollout, entry)
  local try = rollout.tries[#rollout.tries]
  try.entries = (try.entries or 0) + 1
  try.bytes = (try.bytes or 0) + #entry
  add_data({string.format('%s.%d.%d', number, #rollout.tries, try.entries), entry})
  return try.entries
end
