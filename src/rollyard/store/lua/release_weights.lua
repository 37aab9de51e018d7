-- Ends a weight update, and commits `version` unless that is empty. Returns 0 if there is no such update to commit.
-- keys: weights
local model, id, version = unpack(ARGV)
local weights = cjson.decode(redis.call('HGET', K.weights, model) or '{}')
if weights.ended == id then return 1 end
if weights.update ~= id then return version == '' and 1 or 0 end
if version ~= '' then
  if not weights.loading then return 0 end
  weights.version, weights.unknown = tonumber(version), nil
end
weights.ended, weights.update, weights.expires, weights.loading = id, nil, nil, nil
redis.call('HSET', K.weights, model, cjson.encode(weights))
wake('weights')
return 1
