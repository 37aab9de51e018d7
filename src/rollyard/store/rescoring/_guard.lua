-- Whether the job still waits for the copy that starts at rollout `first`. Another replica may have made it.
local function awaits_copy(first)
  local name, checked, stopped = unpack(redis.call('HMGET', K.job, 'name', 'checked', 'stopped'))
  if not name or stopped then return false end
  if checked then return tonumber(checked) == tonumber(first) end
  return setting('closed') == 0 and setting('total') == tonumber(first)
end
