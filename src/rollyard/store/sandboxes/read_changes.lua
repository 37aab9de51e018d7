-- Takes a version. Returns the present one, and for the sandboxes that have changed in between: the state of each that
-- is to start, the ids of those that run, and the ids of the rest. Returns nothing if those changes are not all kept.
-- keys: records index leases faults meta
-- include: sandboxes/_state
local function read_change(number)
  local change = redis.call('HGET', K.meta, change_field(number)) or ''
  local version, its_number, id = string.match(change, '^(%d+%-(%d+)) (%x+)$')
  if tonumber(its_number) == number then return version, id end
end

local first = tonumber(string.match(ARGV[1], '^%d+%-(%d+)$') or '')
if not first or read_change(first) ~= ARGV[1] then return false end

local starting, running, ended, seen = {}, {}, {}, {}
for number = first + 1, tonumber(redis.call('HGET', K.meta, 'changes')) do
  local _, id = read_change(number)
  if not id then return false end
  if not seen[id] then
    seen[id] = true
    local text = redis.call('HGET', K.records, id)
    local state = text and cjson.decode(text).state
    if state == 'starting' then
      table.insert(starting, text)
    elseif state == 'running' then
      table.insert(running, id)
    else
      table.insert(ended, id)
    end
  end
end
return {redis.call('HGET', K.meta, 'version'), starting, running, ended}
