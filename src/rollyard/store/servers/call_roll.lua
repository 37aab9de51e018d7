-- Asks the other live replicas which attempts they hold unrecorded calls of, or reads their answers to roll call `number`.
-- An answer is the roll call's number, then those attempts' ids.
-- Returns the time, the number, each of those replicas with its latest answer, and every lifespan with its score.
-- keys: replicas lifespans roll_call roll_answers
local asker, number = ARGV[1], tonumber(ARGV[2])
local now = now_ms()
local answers = {}
for _, replica in ipairs(redis.call('ZRANGEBYSCORE', K.replicas, now + 1, '+inf')) do
  -- A replica of the first release gives none.
  local answer = redis.call('HGET', K.roll_answers, replica)
  if answer and replica ~= asker then table.insert(answers, {replica, answer}) end
end
if number == 0 and #answers > 0 then
  number = redis.call('INCR', K.roll_call)
  wake('roll_call')
end
return {now, number, answers, redis.call('ZRANGE', K.lifespans, 0, -1, 'WITHSCORES')}
