-- Adds a group that runs the task of the group `parent` again, unless there is one. A closed job takes it too.
-- Returns its first rollout number, or nothing if the job can run no more.
-- keys: job group_ids rollouts data waiting reruns
-- include: rollouts/_state rollouts/_transitions jobs/_new_group
local parent, origin, split = ARGV[1], ARGV[2], ARGV[3]
local position, samples, priority = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local task = {group_id = ARGV[7], digest = ARGV[8], labels = ARGV[9], row = ARGV[10], position = position}

local known = redis.call('HGET', K.reruns, 'of.' .. parent)
if known then return tonumber(known) end
local over = setting('finished_at') > 0 or redis.call('HEXISTS', K.job, 'stopped') == 1
if over or redis.call('EXISTS', K.job) == 0 then return false end

add_groups({task}, samples, priority, split)
local first = task.first
-- Under keepSuccessesOf: no other job has this group, and the old one may be gone by now.
if tonumber(redis.call('HGET', K.job, 'checked')) == first then redis.call('HINCRBY', K.job, 'checked', samples) end
redis.call('HSET', K.reruns, 'of.' .. parent, first, first, origin)
wake('work')
return first
