-- Each model call of a live attempt has a note, named by its request's digest and its own id:
--   owner, started, held   the replica that sends it on; when, or when it failed; and the attempt's held time then
--   caller                 the request that is waiting for the reply or got it; absent once that one has left
--   entry, failed, faulted where its steps are stored; whether they hold an error; whether the model was at fault
--   trainable, doubted     how many of its steps are trainable as stored; whether a retry may have been its own

local function load_call(number, name)
  local text = notes(number .. '|call|' .. name)[1]
  if text then return cjson.decode(text), number .. '|call|' .. name .. '|' .. text end
end

local function save_call(number, name, call, old_note)
  if old_note then redis.call('ZREM', K.notes, old_note) end
  redis.call('ZADD', K.notes, 0, number .. '|call|' .. name .. '|' .. cjson.encode(call))
end

-- A call that the model server failed stands against the attempt until the same request has been answered.
local function set_fault(number, try, name, fault)
  local note = number .. '|fault|' .. string.match(name, '^%x+')
  if fault ~= '' then
    try.faults, try.fault = (try.faults or 0) + redis.call('ZADD', K.notes, 0, note), fault
  elseif try.faults then
    try.faults = try.faults - redis.call('ZREM', K.notes, note)
    if try.faults == 0 then try.faults, try.fault = nil, nil end
  end
end

-- Entries never change, so a step that the agent may not have received is marked in the attempt's state.
local function mark(try, call)
  if not call.entry or call.trainable == 0 then return end
  local entry, reason = tostring(call.entry), call.doubted and 'doubted' or not call.caller and 'unreceived' or nil
  local marks = try.marks or {}
  local change = (reason and 1 or 0) - (marks[entry] and 1 or 0)
  if change ~= 0 then redis.call('HINCRBY', K.job, 'untrainable_calls', change * call.trainable) end
  marks[entry] = reason
  try.marks = next(marks) and marks or nil
end
