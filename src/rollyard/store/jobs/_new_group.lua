-- Adds groups that wait to start. Each task has its group id, digest, labels, row and position.
-- It is given the number of its `first` rollout, and its `entry` in `group_ids`.
local function add_groups(tasks, samples, priority, split)
  if #tasks == 0 then return end
  local first = redis.call('HINCRBY', K.job, 'total', #tasks * samples) - #tasks * samples
  local rollout = {state = 'queued', stage = 'agent', priority = priority, added = now_ms(), split = split, size = samples}
  -- What the groups share is encoded once.
  local shared = string.sub(cjson.encode(rollout), 2)
  local ids, data, states, tickets = {}, {}, {}, {}
  for _, task in ipairs(tasks) do
    local number, position = digits(first), digits(task.position)
    task.first = first
    task.entry = number .. ' ' .. position .. ' ' .. task.digest
    append(ids, task.group_id, task.entry)
    append(data, 'labels.' .. number, task.labels)
    append(data, 'row.' .. number, task.row)
    local state = '{"group":' .. number .. ',"position":' .. position .. ',' .. shared
    for sample = 0, samples - 1 do append(states, digits(first + sample), state) end
    rollout.group = first
    append(tickets, '0', ticket(rollout))
    first = first + samples
  end
  call_with_all('HSET', K.group_ids, ids)
  add_data(data)
  count_bytes(#tasks * samples * ROLLOUT_BYTES)
  call_with_all('HSET', K.rollouts, states)
  call_with_all('ZADD', K.waiting, tickets)
  redis.call('HINCRBY', K.job, 'waiting', #tasks * samples)
end
