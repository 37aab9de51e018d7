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
