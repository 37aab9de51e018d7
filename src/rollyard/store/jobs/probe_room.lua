-- Returns whether the job's namespace has reached its quota. Redis refuses to run it when it is full.
-- keys: job
return (quota_reached())
