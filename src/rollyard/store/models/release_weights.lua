-- Ends a weight update, and commits `version` unless that is empty. Returns 0 if there is no such update to commit.
-- keys: weights
local REMEMBERED_BYTES = 32 * 33
local model, id, version, rolled_back = unpack(ARGV)
local weights = cjson.decode(redis.call('HGET', K.weights, model) or '{}')
if string.find(weights.ended or '', id, 1, true) then return 1 end
if version ~= '' then
  if weights.update ~= id or not weights.loading then return 0 end
  if tonumber(version) < (weights.version or 0) then
    if rolled_back ~= '1' then return 0 end
    weights.rollbacks = weights.rollbacks or {}
    table.insert(weights.rollbacks, {weights.loads, tonumber(version)})
  end
  weights.version, weights.unknown = tonumber(version), nil
end
if weights.update == id then weights.update, weights.expires, weights.loading = nil, nil, nil end
-- One that was still waiting its turn is remembered too, or its last request could take hold after it had ended.
weights.ended = string.sub(id .. ' ' .. (weights.ended or ''), 1, REMEMBERED_BYTES)
redis.call('HSET', K.weights, model, cjson.encode(weights))
wake('weights')
return 1
