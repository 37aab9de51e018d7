-- Adds a group of rollouts for each task: all of them or, on a refusal, none.
-- Each task is its group id, digest, labels and row. Returns the first rollout number and position of each group.
-- keys: job group_ids archived_ids rollouts data waiting
-- include: rollouts/_state rollouts/_transitions jobs/_archived_groups
local samples, priority, split, max_splits = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
if redis.call('EXISTS', K.job) == 0 then return {'missing'} end

local any_archived = redis.call('EXISTS', K.archived_ids) == 1
local function find(group_id)
  local entry = redis.call('HGET', K.group_ids, group_id)
  if entry or not any_archived then return entry end
  local bucket, print = fingerprint(group_id)
  local packed, at = redis.call('HGET', K.archived_ids, bucket) or '', 0
  repeat at = string.find(packed, print, at + 1, true) until not at or at % ARCHIVED_GROUP_BYTES == 1
  return at and string.format('%d %d %08x', struct.unpack(ARCHIVED_GROUP, packed, at + #print))
end

local digests, entries = {}, {}
for i = 5, #ARGV, 4 do
  local group_id, digest = ARGV[i], ARGV[i + 1]
  local known = find(group_id)
  entries[group_id] = known
  local earlier = known and string.match(known, '%S+$') or digests[group_id]
  if earlier and earlier ~= string.sub(digest, 1, #earlier) then return {'conflict', group_id} end
  if not earlier and setting('closed') == 1 then return {'closed'} end
  digests[group_id] = digest
end

if redis.call('HEXISTS', K.job, 'started.' .. split) == 0 then
  if setting('splits') >= max_splits then return {'splits'} end
  redis.call('HINCRBY', K.job, 'splits', 1)
  redis.call('HSET', K.job, 'started.' .. split, 0)
end

local placed = {'ok'}
for i = 5, #ARGV, 4 do
  local entry = entries[ARGV[i]]
  if not entry then
    local first = redis.call('HINCRBY', K.job, 'total', samples) - samples
    local position = redis.call('HINCRBY', K.job, 'groups', 1) - 1
    entry = first .. ' ' .. position .. ' ' .. ARGV[i + 1]
    entries[ARGV[i]] = entry
    redis.call('HSET', K.group_ids, ARGV[i], entry)
    redis.call('HSET', K.data, 'labels.' .. first, ARGV[i + 2], 'row.' .. first, ARGV[i + 3])
    local rollout = {
      state = 'queued', stage = 'agent', group = first, position = position, priority = priority, added = now_ms(),
      split = split, size = samples,
    }
    for number = first, first + samples - 1 do save(number, rollout) end
    redis.call('ZADD', K.waiting, 0, ticket(rollout))
    redis.call('HINCRBY', K.job, 'waiting', samples)
  end
  table.insert(placed, entry)
end
redis.call('HDEL', K.job, 'tasks_refused')
wake('work')
return placed
