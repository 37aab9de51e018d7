-- Loading, saving and indexing sandboxes, whose fields `sandboxes/state.py` defines.
--   records  hash: id -> state
--   index    sorted set, by prefix: the entries that `entries` lists
--   leases   sorted set: clients' sandboxes, by the end of their lease
--   faults   hash: owner -> the first thing that went wrong with one of its sandboxes, for the judge
--   meta     hash: the version of what providers are to run and its latest changes, the queue's counter, and the
--            upkeep's ticks

local CHANGES_KEPT = 1024

-- The field of `meta` that holds a change's version and sandbox id, until a later change takes it over.
local function change_field(number)
  return 'change:' .. number % CHANGES_KEPT
end

local function load(id)
  local text = id and redis.call('HGET', K.records, id)
  return text and cjson.decode(text)
end

local function kind_of(owner)
  return string.match(owner, '^%a+')
end

-- A team's namespace and a slash, a job's id, or nothing for the server's own. Each has its own limit and queue.
local function queue_of(owner)
  return string.match(owner, '^client::0:(.+/)') or string.match(owner, '^%a+:([^:]*)')
end

local function is_wanted(sandbox)
  return sandbox.state == 'starting' or sandbox.state == 'running'
end

local function queue_entry(sandbox)
  return string.format('queued|%s|%015d', queue_of(sandbox.owner), sandbox.turn)
end

local function entries(sandbox)
  local kind, queue = kind_of(sandbox.owner), queue_of(sandbox.owner)
  local found = {'owner|' .. sandbox.owner .. '|' .. (sandbox.request or sandbox.state)}
  if sandbox.state == 'queued' then table.insert(found, queue_entry(sandbox)) end
  if is_wanted(sandbox) then
    table.insert(found, sandbox.state)
    if kind == 'attempt' or kind == 'client' then table.insert(found, 'placed|' .. queue) end
  end
  for i, entry in ipairs(found) do found[i] = entry .. '|' .. sandbox.id end
  return found
end

local function count(prefix)
  return redis.call('ZLEXCOUNT', K.index, '[' .. prefix .. '|', '(' .. prefix .. '}')
end

local function ids(prefix, limit)
  local found = redis.call('ZRANGEBYLEX', K.index, '[' .. prefix .. '|', '(' .. prefix .. '}', 'LIMIT', 0, limit or -1)
  for i, entry in ipairs(found) do found[i] = string.match(entry, '%x+$') end
  return found
end

local function wake_owner(sandbox)
  if sandbox and sandbox.request then wake(sandbox.owner .. '|' .. sandbox.request) end
end

-- Replaces a sandbox's state, or with no new one removes it. Wakes whoever waits for the change.
local function save(id, new)
  local old = load(id)
  if old then redis.call('ZREM', K.index, unpack(entries(old))) end
  if new then
    redis.call('HSET', K.records, id, cjson.encode(new))
    for _, entry in ipairs(entries(new)) do redis.call('ZADD', K.index, 0, entry) end
  else
    redis.call('HDEL', K.records, id)
    redis.call('ZREM', K.leases, id)
  end
  if (old and old.state) == (new and new.state) then return end
  local number = redis.call('HINCRBY', K.meta, 'changes', 1)
  -- With the time, so that a Redis which has lost its data repeats no version.
  local version = string.format('%d-%d', now_ms(), number)
  redis.call('HSET', K.meta, 'version', version, change_field(number), version .. ' ' .. id)
  wake('wanted')
  if old then
    wake_owner(old)
    wake_owner(load(ids('queued|' .. queue_of(old.owner), 1)[1]))
  end
end

local function record_fault(owner, kind, message)
  if kind_of(owner) == 'attempt' or kind_of(owner) == 'container' then
    redis.call('HSETNX', K.faults, owner, cjson.encode({kind, message}))
  end
end

local function not_started(sandbox)
  if sandbox.state == 'queued' then return 'it stopped waiting for a sandbox: sandboxes.limit left no place' end
  return 'it stopped waiting for a sandbox to start' .. (sandbox.message and ': ' .. sandbox.message or '')
end

local function renew(sandbox, term)
  if kind_of(sandbox.owner) ~= 'client' then return end
  -- The upkeep ticks only while there are leases, so idle time must not look like an outage.
  if redis.call('EXISTS', K.leases) == 0 then redis.call('HSET', K.meta, 'tick', now_ms()) end
  redis.call('ZADD', K.leases, now_ms() + term, sandbox.id)
end
