-- What stays of an archived group, so that adding it again is recognised: 6 bytes of its id's hash, then its first
-- rollout number, its position and the start of its digest. Other bits of the hash pick a field of `archived_ids`.
local ARCHIVED_GROUP = '>I5I5I4'
local ARCHIVED_GROUP_BYTES = 20

local function fingerprint(group_id)
  local hash = redis.sha1hex(group_id)
  local bucket = string.sub(hash, 1, 3)
  local short_hash = struct.pack('>I6', tonumber(string.sub(hash, 4, 15), 16))
  return bucket, short_hash
end

-- An entry like those of `group_ids`, with only the start of the digest.
local function find_archived(group_id)
  local bucket, short_hash = fingerprint(group_id)
  local packed = redis.call('HGET', K.archived_ids, bucket) or ''
  local at = string.find(packed, short_hash, 1, true)
  -- A match that is not at the start of a group's bytes is a coincidence.
  while at and at % ARCHIVED_GROUP_BYTES ~= 1 do at = string.find(packed, short_hash, at + 1, true) end
  if not at then return nil end
  local first, position, digest_start = struct.unpack(ARCHIVED_GROUP, packed, at + #short_hash)
  return string.format('%d %d %08x', first, position, digest_start)
end
