-- Adds a group that waits to start. `task` has its group id, digest, labels and row.
-- Returns its first rollout number, and its entry in `group_ids`.
local function add_group(task, position, samples, priority, split)
  local first = redis.call('HINCRBY', K.job, 'total', samples) - samples
  local entry = first .. ' ' .. position .. ' ' .. task.digest
  redis.call('HSET', K.group_ids, task.group_id, entry)
  redis.call('HSET', K.data, 'labels.' .. first, task.labels, 'row.' .. first, task.row)
  local rollout = {
    state = 'queued', stage = 'agent', group = first, position = position, priority = priority, added = now_ms(),
    split = split, size = samples,
  }
  for number = first, first + samples - 1 do save(number, rollout) end
  redis.call('ZADD', K.waiting, 0, ticket(rollout))
  redis.call('HINCRBY', K.job, 'waiting', samples)
  return first, entry
end
