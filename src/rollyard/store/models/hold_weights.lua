-- Begins or renews a weight update, which holds the model's calls for another `term`.
-- Its `manner` is to wait for the calls in flight, or to interrupt them.
-- Returns draining, loading (no call is in flight on any live replica), busy (another update holds it), ended,
-- or the current version if that is above `least`.
-- keys: replicas drained weights
local model, id = ARGV[1], ARGV[2]
local term, least = tonumber(ARGV[3]), tonumber(ARGV[4])
local manner = ARGV[5]
local now = now_ms()
local weights = cjson.decode(redis.call('HGET', K.weights, model) or '{}')
if string.find(weights.ended or '', id, 1, true) then return 'ended' end
if weights.update ~= id then
  if least and least < (weights.version or 0) then return weights.version end
  if weights.update and weights.expires > now then return 'busy' end
  weights.update = id
  weights.manner = manner
  weights.loading = nil
  wake('weights')
end
weights.expires = now + term

local function drained()
  for _, replica in ipairs(redis.call('ZRANGEBYSCORE', K.replicas, now, 'inf')) do
    if not string.find(redis.call('HGET', K.drained, replica), id, 1, true) then return false end
  end
  return true
end
if not weights.loading and drained() then
  if weights.unknown then
    weights.uncommitted = weights.uncommitted or {}
    table.insert(weights.uncommitted, weights.loads)
  end
  -- From here until a commit, nobody knows which weights the engine holds.
  weights.loading = true
  weights.unknown = true
  weights.loads = (weights.loads or 0) + 1
end
redis.call('HSET', K.weights, model, cjson.encode(weights))
return weights.loading and 'loading' or 'draining'
