-- Forgets archived groups, each given as its id in `complete`, its first rollout number and its group id.
-- The first argument is as for evict_fields.lua.
-- keys: job group_ids archived_ids rollouts data finished complete
-- include: rollouts/_state jobs/_archived_groups
if redis.sha1hex(redis.call('HGET', K.job, 'secret') or '') ~= ARGV[1] then return end
redis.call('HDEL', K.job, 'archive_error')
for i = 2, #ARGV, 3 do
  if redis.call('XDEL', K.complete, ARGV[i]) == 1 then
    local first = tonumber(ARGV[i + 1])
    local group_id = ARGV[i + 2]
    local size = load(first).size
    count_bytes(-size * ROLLOUT_BYTES)
    for number = first, first + size - 1 do
      redis.call('XDEL', K.finished, load(number).sequence .. '-0')
      redis.call('HDEL', K.rollouts, number)
    end
    remove_fields(K.data, {'labels.' .. first, 'row.' .. first})
    local position, digest = string.match(redis.call('HGET', K.group_ids, group_id), '%d+ (%d+) (%x+)')
    local bucket, print = fingerprint(group_id)
    local packed = print .. struct.pack(ARCHIVED_GROUP, first, position, tonumber(string.sub(digest, 1, 8), 16))
    redis.call('HSET', K.archived_ids, bucket, (redis.call('HGET', K.archived_ids, bucket) or '') .. packed)
    redis.call('HDEL', K.group_ids, group_id)
  end
end
