-- Whether the job still waits for the copy that starts at rollout `first`. Another replica may have made it.
local function awaits_copy(first)
  return redis.call('EXISTS', K.job) == 1 and setting('closed') == 0 and setting('total') == tonumber(first)
end
