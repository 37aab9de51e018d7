-- Gives an owner the sandbox that it asked for: the one of an earlier request, a warm one, or a new one.
-- Returns its state, or nothing if it would be new and the owner has `per_owner` already. A limit of 0 is none.
-- keys: records index leases faults meta
-- include: sandboxes/_state
local asked, pool = cjson.decode(ARGV[1]), ARGV[2]
local limit, per_owner, term = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local queue = queue_of(asked.owner)

local function has_place(sandbox)
  if limit == 0 then return true end
  local ahead = redis.call('ZLEXCOUNT', K.index, '[queued|' .. queue .. '|', '(' .. queue_entry(sandbox))
  return count('placed|' .. queue) + ahead < limit
end

local sandbox = load(ids('owner|' .. asked.owner .. '|' .. asked.request, 1)[1])
if not sandbox then
  if count('owner|' .. asked.owner) >= per_owner then return false end
  sandbox = asked
  sandbox.turn = redis.call('HINCRBY', K.meta, 'turns', 1)
  if not has_place(sandbox) then save(sandbox.id, sandbox) end
end
if sandbox.state == 'queued' and has_place(sandbox) then
  local warm = load(ids('owner|' .. pool .. '|running', 1)[1] or ids('owner|' .. pool .. '|starting', 1)[1])
  if warm then
    warm.owner = sandbox.owner
    warm.request = sandbox.request
    save(sandbox.id, nil)
    sandbox = warm
    wake('taken')
  else
    sandbox.state = 'starting'
  end
  save(sandbox.id, sandbox)
end
if sandbox.state == 'running' and not sandbox.delivered then
  sandbox.delivered = true
  save(sandbox.id, sandbox)
end
renew(sandbox, term)
return cjson.encode(sandbox)
