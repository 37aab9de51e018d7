-- Starts up to `limit` attempts of the given stages. A term of 0 never expires.
-- While attempts leased under `token` are live, it returns those instead.
-- Returns whether the job is over; at most how many more attempts could start; and each rollout's number and state.
-- With `needs_room`, it returns nothing if the job's namespace has reached its quota.
-- keys: job rollouts notes waiting queue_agent queue_verifier delayed_agent delayed_verifier leases_agent leases_verifier
-- include: rollouts/_state rollouts/_transitions attempts/_presence
local limit, term, token = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3]
local shares_container = ARGV[4] == '1'
local needs_room = ARGV[5] == 'needs_room'
-- By its secret, since another job may have been given a deleted one's id.
if redis.call('HGET', K.job, 'secret') ~= ARGV[6] or setting('finished_at') > 0 then return {1, 0, {}} end
note_runner()

local function queued()
  return setting('waiting') + redis.call('ZCARD', K.queue_agent) + redis.call('ZCARD', K.queue_verifier)
end

local repeated = {}
for _, number in ipairs(notes('lease|' .. token)) do append(repeated, number, redis.call('HGET', K.rollouts, number)) end
if #repeated > 0 or limit == 0 then return {0, queued(), repeated} end
if setting('suspend') == 1 or redis.call('HEXISTS', K.job, 'stopped') == 1 then return {0, 0, {}} end

local now = now_ms()
for _, stage in ipairs({'agent', 'verifier'}) do
  for _, number in ipairs(redis.call('ZRANGEBYSCORE', K['delayed_' .. stage], 0, now, 'LIMIT', 0, 256)) do
    redis.call('ZREM', K['delayed_' .. stage], number)
    enqueue(number, load(number))
  end
end
if queued() == 0 then return {0, 0, {}} end
local at_quota, at_ceiling = quota_reached()
if at_ceiling then return {0, 0, {}} end
if at_quota and needs_room then return false end

-- The first `wanted` waiting groups of each split, as far as its consumers allow, in the queue's order.
local function allowed_groups(wanted)
  local groups, splits = {}, 0
  local head = redis.call('ZRANGE', K.waiting, 0, 0)[1]
  while head do
    local split = read_ticket(head)
    local allowed = tonumber(redis.call('HGET', K.job, 'allowed.' .. split))
    local count = wanted
    if allowed then count = math.max(0, math.min(wanted, allowed - setting('started.' .. split))) end
    for _, text in ipairs(redis.call('ZRANGEBYLEX', K.waiting, '[' .. head, '(' .. split .. '}', 'LIMIT', 0, count)) do
      append(groups, read_group(text))
    end
    splits = splits + 1
    head = redis.call('ZRANGEBYLEX', K.waiting, '(' .. split .. '}', '+', 'LIMIT', 0, 1)[1]
  end
  if splits > 1 then table.sort(groups, function(a, b) return a.place < b.place end) end
  return groups
end

-- The waiting groups that the next `wanted` rollouts belong to.
local function next_groups(wanted)
  local queue = redis.call('ZRANGE', K.queue_agent, 0, wanted - 1, 'WITHSCORES')
  local groups, ahead, next_score = {}, 0, 2
  for _, group in ipairs(allowed_groups(wanted)) do
    while queue[next_score] and tonumber(queue[next_score]) <= group.place do
      ahead = ahead + 1
      next_score = next_score + 2
    end
    if ahead >= wanted then break end
    append(groups, group)
    ahead = ahead + group.size
  end
  return groups
end

local function start_attempts(stage, numbers)
  local entries, leases, lease_notes = load_all(numbers), {}, {}
  local lease_end = term > 0 and digits(now + term) or 'inf'
  local outage = setting('outage')
  for _, entry in ipairs(entries) do
    local rollout = entry.rollout
    rollout.state = 'running'
    rollout.tries = rollout.tries or {}
    -- Numbered, since a late copy of a request brings the token of an attempt that is over.
    local fence = string.format('%s.%x%s', stage, #rollout.tries + 1, token)
    append(rollout.tries, {stage = stage, fence = fence, started = now, outage = outage})
    append(leases, lease_end, entry.number)
    append(lease_notes, '0', 'lease|' .. token .. '|' .. entry.number)
  end
  call_with_all('ZADD', K['leases_' .. stage], leases)
  call_with_all('ZADD', K.notes, lease_notes)
  return save_all(entries)
end

local busy = running()
local free = setting('parallelism') - busy
local leased = {}
for i = 7, #ARGV do
  local stage, room = ARGV[i], free
  -- Places are kept for waiting verifiers, or no reward would come until the last agent had started.
  if stage == 'agent' then room = room - redis.call('ZCARD', K.queue_verifier) end
  -- A shared container keeps its rollout's place until the score is in. On a full cluster the agents are waiting
  -- for its room, so its verifier must never wait for them.
  if shares_container then room = stage == 'agent' and room - redis.call('ZCARD', K.delayed_verifier) or limit end
  if stage == 'agent' and has_unchecked() then room = 0 end
  local wanted = math.max(0, math.min(limit, room))
  if stage == 'agent' and wanted > 0 then start_groups(next_groups(wanted)) end
  local popped, numbers = redis.call('ZPOPMIN', K['queue_' .. stage], wanted), {}
  for j = 1, #popped, 2 do append(numbers, popped[j]) end
  if #numbers > 0 then
    for _, part in ipairs(start_attempts(stage, numbers)) do append(leased, part) end
  end
  limit = limit - #numbers
  free = free - #numbers
end
-- The reaper ticks only while attempts run, so idle time must not look like an outage.
if busy == 0 and #leased > 0 then redis.call('HSET', K.job, 'tick', now, 'started', 1) end
-- A request that was not filled has taken all that there was.
if limit > 0 then return {0, 0, leased} end
return {0, shares_container and queued() or math.max(0, math.min(free, queued())), leased}
