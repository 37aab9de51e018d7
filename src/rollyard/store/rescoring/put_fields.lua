-- Stores field and value pairs for the copy that starts at the given rollout. Nothing reads them until it is added.
-- Returns 1, or 0 if the job no longer waits for that copy.
-- keys: job data
-- include: rescoring/_guard
if not awaits_copy(ARGV[1]) then return 0 end
for i = 2, #ARGV, 2 do replace_field(K.data, ARGV[i], ARGV[i + 1]) end
return 1
