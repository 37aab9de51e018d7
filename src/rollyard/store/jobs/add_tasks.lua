-- Adds a group of rollouts for each task: all of them or, on a refusal, none.
-- Each task is its group id, digest, labels and row. Returns the first rollout number and position of each group.
-- keys: job group_ids archived_ids rollouts data waiting
-- include: rollouts/_state rollouts/_transitions jobs/_archived_groups jobs/_new_group
local samples = tonumber(ARGV[1])
local priority = tonumber(ARGV[2])
local split = ARGV[3]
local max_splits = tonumber(ARGV[4])
local tasks, group_ids = {}, {}
for i = 5, #ARGV, 4 do
  append(tasks, {group_id = ARGV[i], digest = ARGV[i + 1], labels = ARGV[i + 2], row = ARGV[i + 3]})
  append(group_ids, ARGV[i])
end

if redis.call('EXISTS', K.job) == 0 then return {'missing'} end

local any_archived = redis.call('EXISTS', K.archived_ids) == 1
local is_closed, position = setting('closed') == 1, setting('groups')
local new, new_by_id = {}, {}
for i, entry in ipairs(redis.call('HMGET', K.group_ids, unpack(group_ids))) do
  local task = tasks[i]
  -- A known group's entry has its first rollout number, its position and its digest, or the start of that.
  task.entry = entry or (any_archived and find_archived(task.group_id))
  local twin = new_by_id[task.group_id]
  local earlier = task.entry and string.match(task.entry, '%S+$') or (twin and twin.digest)
  if earlier then
    if earlier ~= string.sub(task.digest, 1, #earlier) then return {'conflict', task.group_id} end
  elseif is_closed then
    return {'closed', redis.call('HGET', K.job, 'stop_message') or ''}
  else
    task.position = position + #new
    new_by_id[task.group_id] = task
    append(new, task)
  end
end

if #new > 0 and quota_reached() then return {'quota', setting('quota')} end

if redis.call('HEXISTS', K.job, 'started.' .. split) == 0 then
  if setting('splits') >= max_splits then return {'splits'} end
  redis.call('HINCRBY', K.job, 'splits', 1)
  redis.call('HSET', K.job, 'started.' .. split, 0)
end

redis.call('HINCRBY', K.job, 'groups', #new)
add_groups(new, samples, priority, split)
local placed = {'ok'}
for _, task in ipairs(tasks) do append(placed, task.entry or new_by_id[task.group_id].entry) end
redis.call('HDEL', K.job, 'tasks_refused')
wake('work')
return placed
