-- Returns each group id's entry, as in `group_ids`, or else nothing. With a first argument of 1, a group that
-- has yet to be checked for a success to keep counts as unknown.
-- keys: job group_ids archived_ids
-- include: jobs/_archived_groups
local checked = ARGV[1] == '1' and tonumber(redis.call('HGET', K.job, 'checked')) or math.huge
local entries = {}
for i = 2, #ARGV do
  local entry = redis.call('HGET', K.group_ids, ARGV[i]) or find_archived(ARGV[i])
  entries[i - 1] = entry and tonumber(string.match(entry, '%d+')) < checked and entry or false
end
return entries
