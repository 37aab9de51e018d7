-- Keeps the id of a job that is about to be deleted from teams, for ARGV[1] seconds. It may be a RolloutJob's, whose
-- operator would take a new job of that id for its own. A job that a team made leaves no mark, which no quota would count.
-- keys: job retired
if redis.call('EXISTS', K.job) == 1 and redis.call('HEXISTS', K.job, 'by_team') == 0 then
  redis.call('SET', K.retired, 1, 'EX', ARGV[1])
end
