-- Gives live attempts their endpoints for one model, and counts them in the job's loads until they end.
-- Each move is a rollout's number, the fence, the endpoint that was read, and the new one.
-- Returns the loads; or nothing, with nothing changed, if one of them has moved since, or if `version` is given and any has.
-- keys: job rollouts
-- include: rollouts/_state
local auxiliary, version, moves = ARGV[1], tonumber(ARGV[2]), cjson.decode(ARGV[3])
if version and version ~= setting('placements') then return nil end

local moved, removed, added = {}, {}, {}
for _, move in ipairs(moves) do
  local number, fence, old, new = unpack(move)
  local rollout, try = live(number, fence)
  if rollout then
    try.endpoints = try.endpoints or {}
    if (try.endpoints[auxiliary] or '') ~= old then return nil end
    try.endpoints[auxiliary] = new
    moved[number] = rollout
    table.insert(added, new)
    if old ~= '' then table.insert(removed, old) end
  end
end

-- The job may have been deleted, and must not come back as two fields.
if #added > 0 then
  for number, rollout in pairs(moved) do save(number, rollout) end
  change_loads(removed, added)
  redis.call('HINCRBY', K.job, 'placements', 1)
end
return redis.call('HGET', K.job, 'loads') or '{}'
