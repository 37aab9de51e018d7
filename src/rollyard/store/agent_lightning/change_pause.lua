-- Changes a model's last pause, and returns it. `agent_lightning/models.py` defines the fields.
-- `begin` starts one unless one is in force, `resume` ends the one of that id, `forget` removes it, and `read` reads.
-- keys: pauses
local model, action, id, value, term = unpack(ARGV)
local now = now_ms()
local pause = cjson.decode(redis.call('HGET', K.pauses, model) or '{}')
if action == 'begin' and (pause.expires or 0) <= now then
  pause = {id = id, reason = value, expires = now + term}
  redis.call('HSET', K.pauses, model, cjson.encode(pause))
elseif action == 'resume' and pause.id == id then
  pause = {id = id, resumed = true, version = tonumber(value)}
  redis.call('HSET', K.pauses, model, cjson.encode(pause))
elseif action == 'forget' and pause.id == id then
  redis.call('HDEL', K.pauses, model)
end
if pause.expires then
  pause.seconds_left = math.max(0, pause.expires - now) / 1000
  pause.expires = nil
end
return cjson.encode(pause)
