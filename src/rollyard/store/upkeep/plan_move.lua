-- What a job needs of the archive: delete; evict, with the last receipt archived; move, with that and the plan; wait;
-- or rest, for good. A plan is the last receipt to move and a token, and stands until it is committed.
-- `after` and `retention` are in milliseconds, and absent if there is no archive or no limit.
-- keys: job complete
local after = tonumber(ARGV[1])
local retention = tonumber(ARGV[2])
local max_rollouts = tonumber(ARGV[3])
local mover = ARGV[4]
local term = tonumber(ARGV[5])
local token = ARGV[6]

local now = now_ms()
local ended = setting('finished_at')
local archived = setting('archived')
if setting('deleting') == 1 or (retention and ended > 0 and now >= ended + retention) then return {'delete'} end

local function nothing_due(need)
  redis.call('HDEL', K.job, 'archive_error')
  return {need}
end

-- An entry of `complete` is its id and then its fields: the group's label, which ends in its size, and the time.
local function size(entry) return tonumber(string.match(entry[2][2], '%d+$')) end
local function completed(entry) return tonumber(entry[2][4]) end

local oldest = after and redis.call('XRANGE', K.complete, '-', '+', 'COUNT', 1)[1]
if not oldest then
  if ended > 0 and not retention then return nothing_due('rest') end
  return nothing_due('wait')
end
if tonumber(string.match(oldest[1], '%d+')) <= archived then return {'evict', archived} end
if redis.call('HGET', K.job, 'mover') ~= mover and setting('mover_until') > now then return {'wait'} end

if redis.call('HEXISTS', K.job, 'plan') == 0 then
  if completed(oldest) > now - after then return nothing_due('wait') end
  local last = archived
  local rollouts = 0
  for _, entry in ipairs(redis.call('XRANGE', K.complete, '-', '+', 'COUNT', max_rollouts)) do
    -- Those of half the age go along, or each group would get a file of its own.
    if rollouts >= max_rollouts or (last > archived and completed(entry) > now - after / 2) then break end
    last = last + 1
    rollouts = rollouts + size(entry)
  end
  redis.call('HSET', K.job, 'plan', string.format('%d %s', last, token))
end
redis.call('HSET', K.job, 'mover', mover, 'mover_until', now + term)
return {'move', archived, redis.call('HGET', K.job, 'plan')}
