-- Each model call of a live attempt has a note, named by its request's digest and its first caller.
-- `steps/call.py` defines the fields.

local function load_call(number, name)
  local text = notes(number .. '|call|' .. name)[1]
  if text then return cjson.decode(text), number .. '|call|' .. name .. '|' .. text end
end

local function call_note(number, name, call)
  return number .. '|call|' .. name .. '|' .. cjson.encode(call)
end

local function save_call(number, name, call, old_note)
  if old_note then redis.call('ZREM', K.notes, old_note) end
  redis.call('ZADD', K.notes, '0', call_note(number, name, call))
end

-- What the gateway keeps of an answered call is a note that begins so, and sorts by entry.
local function past_note(number, entry)
  return string.format('%s|past|%06d', number, entry)
end

-- Entries never change, so a step that the agent may not have received is marked in the attempt's state.
local function mark(try, call)
  if not call.entry or call.trainable == 0 then return end
  local reason = nil
  if call.doubted then
    reason = 'doubted'
  elseif not call.caller then
    reason = 'unreceived'
  end

  local marks = try.marks or {}
  local entry = tostring(call.entry)
  if reason and not marks[entry] then
    redis.call('HINCRBY', K.job, 'untrainable_calls', call.trainable)
  elseif marks[entry] and not reason then
    redis.call('HINCRBY', K.job, 'untrainable_calls', -call.trainable)
  end
  marks[entry] = reason
  if next(marks) then try.marks = marks else try.marks = nil end
end

-- What was kept of each call after `last_entry`.
local function past_notes(number, last_entry)
  local past = redis.call('ZRANGEBYLEX', K.notes, '[' .. past_note(number, last_entry + 1), '(' .. number .. '|past}')
  for i, note in ipairs(past) do past[i] = string.sub(note, #(number .. '|past|') + 1) end
  return past
end
