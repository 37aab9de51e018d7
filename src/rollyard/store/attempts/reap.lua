-- Ends up to `limit` attempts whose leases ran out. Returns what the job needs next: nothing, a sweep, or ticks.
-- After that come the job's name, and the number and the state of each of those rollouts.
-- keys: all
-- include: rollouts/_state rollouts/_transitions
local term, stall = tonumber(ARGV[1]), tonumber(ARGV[2])
local limit, ending, failure = unpack(ARGV, 3)
if redis.call('EXISTS', K.job) == 0 or setting('finished_at') > 0 then return {'nothing'} end
if redis.call('HEXISTS', K.job, 'stopped') == 1 then return {'sweep'} end
if running() == 0 then return {'ticks'} end

local now = now_ms()
local gap = now - setting('tick')
redis.call('HSET', K.job, 'tick', now)
-- Attempts get back the time that we were away. After long, every lease gets a full term too: nobody could heartbeat.
if gap > stall then redis.call('HINCRBY', K.job, 'outage', gap) end
if gap > term / 3 then redis.call('HSET', K.job, 'grace_until', now + term) end
if now < setting('grace_until') then return {'ticks'} end

local reply = {'ticks', redis.call('HGET', K.job, 'name')}
for _, stage in ipairs({'agent', 'verifier'}) do
  local expired = redis.call('ZRANGEBYSCORE', K['leases_' .. stage], 0, now, 'LIMIT', 0, limit)
  for _, number in ipairs(expired) do
    end_attempt(number, load(number), 'lost', ending, failure, '')
    table.insert(reply, {number, redis.call('HGET', K.rollouts, number)})
  end
  if #expired > 0 then announce() end
end
return reply
