-- Runs before count.lua, in the same script, and checks that Redis still has this writer's events.
--
-- The last three KEYS are the shard's state, the number of the writer's last call, and the set of
-- writers that still have a backlog. The state holds a random `id`, which changes only if Redis is
-- emptied, and `lost_at`: the last time at which any writer found that events were lost for good.
--
-- The reply is `{id, stored call, lost_at, other writers with a backlog, totals}`. It has no totals
-- if the check fails, and nothing has then been counted.
local state, writer, late_writers = unpack(KEYS, #KEYS - 2)
local known_id, new_id, last_call, this_call, lost_at, has_backlog = unpack(ARGV, 4)

-- Redis refuses a script for lack of memory only at its first write, so that must be one that adds.
redis.call('HSETNX', state, 'id', new_id)
redis.call('SREM', late_writers, writer)
local others_with_backlog = redis.call('SCARD', late_writers)
if has_backlog == '1' then
  redis.call('SADD', late_writers, writer)
  redis.call('EXPIRE', late_writers, 2)
end

local shard_id, stored_lost_at = unpack(redis.call('HMGET', state, 'id', 'lost_at'))
if tonumber(lost_at) > tonumber(stored_lost_at or 0) then
  redis.call('HSET', state, 'lost_at', lost_at)
else
  lost_at = stored_lost_at or '0'
end

local stored_call = tonumber(redis.call('GET', writer) or 0)
if (known_id ~= '' and known_id ~= shard_id) or stored_call < tonumber(last_call) then
  return { shard_id, stored_call, lost_at, others_with_backlog }
end
-- A call that timed out may run after a later one. A live writer renews this key every few seconds.
redis.call('SET', writer, string.format('%d', math.max(stored_call, tonumber(this_call))), 'EX', 86400)

