-- When a runner last asked for a job's work or sent a heartbeat. `summaries/job_status.py` tells from it that none is left.

-- At most once a second, so that a busy job writes little more to Redis's log.
local function note_runner()
  if now_ms() - setting('runner_heard') >= 1000 and redis.call('EXISTS', K.job) == 1 then
    redis.call('HSET', K.job, 'runner_heard', digits(now_ms()))
  end
end
