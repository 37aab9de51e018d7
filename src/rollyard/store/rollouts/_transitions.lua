-- How a rollout moves from waiting to queued, running and finished. `rollouts/state.py` defines the fields.
-- A function that takes `entries`, as `load_all` gives them, takes each rollout at most once.

local FIRST_BACKOFF_MS, LONGEST_BACKOFF_MS = 500, 30000
local TOKEN_DIGITS = 16

local function running()
  return redis.call('ZCARD', K.leases_agent) + redis.call('ZCARD', K.leases_verifier)
end

-- Under keepSuccessesOf, whether some rollouts have yet to be looked for in the old job. Until they have, no agent
-- starts, so nothing but the copy writes their fields.
local function has_unchecked()
  local checked = redis.call('HGET', K.job, 'checked')
  return checked and tonumber(checked) < setting('total')
end

-- Higher priority first, then in the order added. A retry keeps its place.
local function place(number, priority)
  return number - priority * 2 ^ 40
end

local function enqueue(number, rollout)
  redis.call('ZADD', K['queue_' .. rollout.stage], place(number, rollout.priority), number)
end

-- A group's member of `waiting`, where each split sorts as the queue does.
local function ticket(rollout)
  return string.format('%s|%04d|%012d|%d', rollout.split, 1000 - rollout.priority, rollout.group, rollout.size)
end

local function read_ticket(text)
  local split, rank, first, size = string.match(text, '(%x+)|(%d+)|(%d+)|(%d+)')
  return split, 1000 - rank, tonumber(first), tonumber(size)
end

-- Adds each of a table's numbers to the job's counter of that name.
local function add_counts(counts)
  for name, count in pairs(counts) do redis.call('HINCRBY', K.job, name, count) end
end

local function read_group(text)
  local split, priority, first, size = read_ticket(text)
  return {ticket = text, split = split, first = first, size = size, place = place(first, priority)}
end

-- Moves the rollouts of waiting groups, as `read_group` gives them, to the queue.
local function start_groups(groups)
  if #groups == 0 then return end
  local tickets, queued, counts = {}, {}, {waiting = 0}
  for _, group in ipairs(groups) do
    append(tickets, group.ticket)
    for i = 0, group.size - 1 do append(queued, digits(group.place + i), digits(group.first + i)) end
    local started = 'started.' .. group.split
    counts[started] = (counts[started] or 0) + 1
    counts.waiting = counts.waiting - group.size
  end
  call_with_all('ZREM', K.waiting, tickets)
  call_with_all('ZADD', K.queue_agent, queued)
  add_counts(counts)
end

-- Starts one group, unless that was done before.
local function start_group(text)
  if redis.call('ZSCORE', K.waiting, text) then start_groups({read_group(text)}) end
end

-- Counts a finished rollout in its group. Returns the group's label if that was its last.
local function advance_group(rollout)
  local group, size = rollout.group, rollout.size
  local label = string.format('%s|%d|%d', rollout.split, group, size)
  if size == 1 then return label end
  if redis.call('HINCRBY', K.progress, group, 1) < size then
    if rollout.state == 'succeeded' and redis.call('HINCRBY', K.progress, 'ok.' .. group, 1) >= size / 2 then
      redis.call('ZADD', K.stragglers, 'NX', rollout.finished, label)
    end
    return nil
  end
  redis.call('HDEL', K.progress, group, 'ok.' .. group)
  redis.call('ZREM', K.stragglers, label)
  return label
end

-- Counts and lists rollouts that have been given their final state.
local function finalize_all(entries)
  if #entries == 0 then return end
  local finished, complete = setting('finished'), setting('complete')
  local counts, at = {finished = #entries}, digits(now_ms())
  for i, entry in ipairs(entries) do
    local rollout = entry.rollout
    rollout.finished = now_ms()
    rollout.sequence = finished + i
    counts[rollout.state] = (counts[rollout.state] or 0) + 1
    redis.call('XADD', K.finished, string.format('%d-0', rollout.sequence), 'n', entry.number)
    local label = advance_group(rollout)
    if label then
      local of_split = 'complete.' .. rollout.split
      counts[of_split] = (counts[of_split] or 0) + 1
      counts.complete = (counts.complete or 0) + 1
      redis.call('XADD', K.complete, string.format('%d-0', complete + counts.complete), 'g', label, 'at', at)
    end
  end
  add_counts(counts)
end

local function finalize(number, rollout, state)
  rollout.state = state
  finalize_all({{number = number, rollout = rollout}})
end

-- Called once by each script that may have finished a rollout, or freed a place for one.
local function announce()
  if setting('closed') == 1 and setting('finished') == setting('total') then
    redis.call('HSETNX', K.job, 'finished_at', now_ms())
    wake('end')
  end
  wake('work')
end

-- Takes away the leases of running rollouts, and all that is noted of their attempts.
local function revoke_all(entries)
  local leases, lease_notes, endpoints = {agent = {}, verifier = {}}, {}, {}
  -- An attempt's own notes begin with a digit.
  local any_own_notes = redis.call('ZLEXCOUNT', K.notes, '[0', '(:') > 0
  for _, entry in ipairs(entries) do
    local number, rollout = entry.number, entry.rollout
    local try = rollout.tries[#rollout.tries]
    if try.asked then count_pending(try, -try.pending) end
    append(leases[rollout.stage], number)
    append(lease_notes, 'lease|' .. string.sub(try.fence, -TOKEN_DIGITS) .. '|' .. number)
    if any_own_notes then redis.call('ZREMRANGEBYLEX', K.notes, '[' .. number .. '|', '(' .. number .. '}') end
    for _, endpoint in pairs(try.endpoints or {}) do append(endpoints, endpoint) end
    if try.note_bytes then count_bytes(-try.note_bytes) end
    try.ended = now_ms()
    try.note_bytes = nil
    try.fence = nil
    try.outage = nil
    try.pending = nil
    try.pending_auxiliary = nil
    try.held_until = nil
    try.endpoints = nil
  end
  if #endpoints > 0 then change_loads(endpoints, {}) end
  call_with_all('ZREM', K.notes, lease_notes)
  for stage, numbers in pairs(leases) do call_with_all('ZREM', K['leases_' .. stage], numbers) end
end

-- Ends a rollout that is queued or running, and not in `waiting`.
local function cut_short(number, rollout, state)
  if rollout.state == 'running' then revoke_all({{number = number, rollout = rollout}}) end
  redis.call('ZREM', K['queue_' .. rollout.stage], number)
  redis.call('ZREM', K['delayed_' .. rollout.stage], number)
  rollout.swept = true
  finalize(number, rollout, state)
  save(number, rollout)
end

-- Spends one of a rollout's tries. Returns `failed` if that was its last, and otherwise starts its backoff.
local function retry(number, rollout, outcome)
  local budget = outcome == 'failed' and rollout.stage or 'lost'
  local spent = (rollout['spent_' .. budget] or 0) + 1
  rollout['spent_' .. budget] = spent
  if spent >= setting('budget_' .. budget) then return 'failed' end
  if outcome == 'restart' then rollout.stage = 'agent' end
  -- Spread out, so that a task which killed its pod does not meet the same neighbours again.
  local backoff = math.min(FIRST_BACKOFF_MS * 2 ^ (spent - 1) * (1 + math.random()), LONGEST_BACKOFF_MS)
  redis.call('ZADD', K['delayed_' .. rollout.stage], now_ms() + backoff, number)
  return 'queued'
end

local function count_rewards(entries)
  local rewarded, whole_sum = 0, 0
  for _, entry in ipairs(entries) do
    local text = entry.reward
    if entry.rollout.state == 'succeeded' and text ~= '' then
      rewarded = rewarded + 1
      -- Redis adds with more digits than Lua has, so only small whole numbers are added here.
      local reward = tonumber(text)
      if reward % 1 == 0 and math.abs(reward) < 2 ^ 31 then
        whole_sum = whole_sum + reward
      else
        redis.call('HINCRBYFLOAT', K.job, 'reward_sum', text)
      end
    end
  end
  if rewarded == 0 then return end
  redis.call('HINCRBY', K.job, 'rewarded', rewarded)
  redis.call('HINCRBYFLOAT', K.job, 'reward_sum', digits(whole_sum))
end

-- Stops the job, as `jobs/stop_job.lua` does, once more rollouts than its limit have failed in attempts of its own.
local function count_failures(count)
  local most = count > 0 and tonumber(redis.call('HGET', K.job, 'max_failed'))
  if not most then return end
  local failed = redis.call('HINCRBY', K.job, 'own_failures', count)
  if failed > most and redis.call('HSETNX', K.job, 'stopped', 'failed') == 1 then
    local message = string.format('the job was stopped since its failed rollouts, %d, exceeded maxFailedRollouts: %d', failed, most)
    redis.call('HSET', K.job, 'closed', 1, 'stop_message', message, 'stop_reason', 'MaxFailedRolloutsExceeded')
  end
end

-- Ends live attempts. Each entry also has its `outcome` and `ending`, and a `failure` and a `reward` that may be empty.
-- An outcome is passed, failed (the program's own fault), lost (anything else's) or released (nobody's).
-- Restart is lost, with the agent's work lost too. Unrunnable is a failure that no retry could mend.
local function end_attempts(entries)
  revoke_all(entries)
  local has_verifier = setting('budget_verifier') > 0
  local endings, final, failures = {}, {}, 0
  for _, entry in ipairs(entries) do
    local number, rollout, outcome = entry.number, entry.rollout, entry.outcome
    append(endings, string.format('%s.%d', number, #rollout.tries), entry.ending)
    if entry.failure ~= '' then redis.call('HSET', K.job, 'last_error', entry.failure) end
    rollout.state = 'queued'
    if outcome == 'released' then
      enqueue(number, rollout)
    elseif outcome == 'unrunnable' then
      rollout.state = 'failed'
    elseif outcome ~= 'passed' then
      rollout.state = retry(number, rollout, outcome)
    elseif rollout.stage == 'agent' and has_verifier then
      rollout.stage = 'verifier'
      enqueue(number, rollout)
    else
      rollout.state = 'succeeded'
      -- As text, since cjson would round it.
      if entry.reward ~= '' then rollout.reward = entry.reward end
    end
    if rollout.state ~= 'queued' then append(final, entry) end
    if rollout.state == 'failed' then failures = failures + 1 end
  end
  count_failures(failures)
  add_data(endings)
  count_rewards(final)
  finalize_all(final)
  save_all(entries)
end

local function end_attempt(number, rollout, outcome, ending, failure, reward)
  end_attempts({{number = number, rollout = rollout, outcome = outcome, ending = ending, failure = failure, reward = reward}})
end
