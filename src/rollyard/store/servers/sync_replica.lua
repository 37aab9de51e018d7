-- Says that a server replica is alive for another `term`, and which weight updates it has no calls in flight for.
-- Notes its lifespan, and its answer to the last roll call that it saw. Forgets replicas that have gone quiet,
-- and the `dead` one at once. Returns the time, the state of every model's weights,
-- and whether a replica of the first release may be alive.
-- keys: replicas drained weights lifespans roll_answers first_release
local LIFESPANS_KEPT = 256
local LONGEST_OUTAGE_MS, RECONNECT_MS = 600000, 15000
local replica, term, updates = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local joined, where, fate = ARGV[4], ARGV[5], ARGV[6]
local answer, dead = ARGV[7], ARGV[8]
local now = now_ms()
redis.call('ZADD', K.replicas, now + term, replica)
redis.call('HSET', K.drained, replica, updates)
if redis.call('HGET', K.roll_answers, replica) ~= answer then
  redis.call('HSET', K.roll_answers, replica, answer)
  wake('roll_answer')
end

-- Those of the first release answer no roll call. An upgrade may restart Redis, and one of them may be the last to
-- find it again, so one that went quiet without leaving is given time to come back.
local older = false
for _, other in ipairs(redis.call('ZRANGEBYSCORE', K.replicas, now - LONGEST_OUTAGE_MS, '+inf')) do
  if redis.call('HEXISTS', K.roll_answers, other) == 0 then
    older = true
    if tonumber(redis.call('ZSCORE', K.replicas, other)) <= now then
      redis.call('SET', K.first_release, other, 'PX', RECONNECT_MS)
    end
  end
end
older = older or redis.call('EXISTS', K.first_release) == 1

if dead ~= '' then redis.call('ZADD', K.replicas, 'XX', 0, dead) end
for _, quiet in ipairs(redis.call('ZRANGEBYSCORE', K.replicas, 0, now)) do
  redis.call('ZREM', K.replicas, quiet)
  redis.call('HDEL', K.drained, quiet)
  redis.call('HDEL', K.roll_answers, quiet)
end

-- A lifespan is scored by when it was last known to go on.
local lifespan = replica .. ' ' .. (joined == '0' and string.format('%d', now) or joined) .. ' ' .. where
if fate == 'serving' then
  redis.call('ZADD', K.lifespans, now, lifespan .. ' serving')
elseif redis.call('ZREM', K.lifespans, lifespan .. ' serving') == 1 then
  redis.call('ZADD', K.lifespans, now, lifespan .. ' stopped')
end
redis.call('ZREMRANGEBYRANK', K.lifespans, 0, -LIFESPANS_KEPT - 1)

-- Or one that died before its next sync would seem to have gone before this one came, and not to be getting calls.
if joined == '0' and fate == 'serving' then wake('joined') end
if updates ~= '' then wake('drained') end

return {now, redis.call('HGETALL', K.weights), older and 1 or 0}
