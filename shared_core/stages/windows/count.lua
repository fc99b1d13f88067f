-- Implements `Store.count` (see store.py) as one atomic step.
--
-- ARGV holds the groups as JSON, the server's time, and the events as `redis_events.py` packs them.
-- An event has two KEYS, for its group and key, and then two for each series of format 1.
--
-- The first is a sorted set whose members are ordered as bytes, and start with a tag:
--   a measure's tag, a position and an amount, for each event that counts in that measure;
--   LOG, a position, an id and a content, for each event, so that old answers can be deleted;
--   a cursor's tag, an amount and a position, for each event in a cursor of the kind `rank`.
-- A position is a time and then a sequence number.
--
-- The second is a hash. It holds the key's `state`, each event's answers under its id, and how often
-- each value occurs in a cursor of the kind `distinct`.
--
-- A *cursor* holds the totals of one range of a measure. Moving it reads only the events that enter
-- or leave the range, so a busy key costs no more than a quiet one.
local ADD, WHAT_IF, FILL = 0, 2, 3
local LOG, LAST, FIRST_SEQUENCE, EVENTS_BETWEEN_TRIMS = 'r0000000', 2 ^ 48 - 1, 2 ^ 16, 16
local SUM_SCALE, LARGEST, NAN = 2 ^ -32, 1.7976931348623157e308, 0 / 0
local call, pack, read = redis.call, struct.pack, struct.unpack
local groups, now = cjson.decode(ARGV[1]), tonumber(ARGV[2])
local members, hash, state -- those of the event that is being counted

local function inverted(bytes, offset)
  local high, low = read('>II', bytes, offset)
  return pack('>II', 4294967295 - high, 4294967295 - low)
end

-- Returns 8 bytes that sort as the numbers do.
local function sortable(number)
  return number >= 0 and pack('>d', -math.abs(number)) or inverted(pack('>d', number), 1)
end

local function number_after_tag(member)
  return member:byte(9) >= 128 and 0 - read('>d', member, 9) or (read('>d', inverted(member, 9)))
end

local function position(time, sequence)
  return sortable(time) .. pack('>I6', sequence)
end

local function is_before(time, sequence, later_time, later_sequence)
  return time < later_time or (time == later_time and sequence < later_sequence)
end

-- Adds to a sum that is kept exactly, as numbers whose bits do not overlap (Shewchuk, 1997).
local function add_exactly(parts, number)
  local kept = 0
  for index = 1, #parts do
    local part = parts[index]
    local sum = number + part
    local absorbed = sum - number
    local rest = (number - (sum - absorbed)) + (part - absorbed)
    parts[index], number = nil, sum
    if rest ~= 0 then
      kept = kept + 1
      parts[kept] = rest
    end
  end
  parts[kept + 1] = number
end

local function rounded_sum(parts)
  local sum = parts[#parts] or 0
  for index = #parts - 1, 1, -1 do
    local next_sum = sum + parts[index]
    local rest = parts[index] - (next_sum - sum)
    sum = next_sum
    if rest ~= 0 then -- at a tie, the sign of the next part decides
      local is_past_tie = index > 1 and (rest < 0) == (parts[index - 1] < 0) and sum + 2 * rest - sum == 2 * rest
      return is_past_tie and sum + 2 * rest or sum
    end
  end
  return sum
end

-- Makes an event enter (`sign` 1) or leave (-1) a cursor. `additions` defers writing to the set.
local function include(tag, cursor, sign, time, place, amount, additions)
  cursor.n = cursor.n + sign
  cursor.first = cursor.n > 0 and math.min(cursor.first or time, time) or nil
  if cursor.kind == 'sum' then
    add_exactly(cursor.parts, sign * amount * SUM_SCALE)
  elseif cursor.kind == 'distinct' then
    local field = tag .. pack('<d', amount)
    local occurrences = call('HINCRBY', hash, field, sign)
    if occurrences == 0 then
      call('HDEL', hash, field)
    end
    cursor.values = cursor.values + (occurrences == (sign + 1) / 2 and sign or 0)
  elseif sign == 1 then -- `min` and `max` are nil while they must be looked up
    cursor.min = cursor.n == 1 and amount or cursor.min and math.min(cursor.min, amount)
    cursor.max = cursor.n == 1 and amount or cursor.max and math.max(cursor.max, amount)
    if additions then
      additions[#additions + 1] = '0'
      additions[#additions + 1] = tag .. sortable(amount) .. place
    else
      call('ZADD', members, '0', tag .. sortable(amount) .. place)
    end
  else
    cursor.min = cursor.min ~= amount and cursor.min or nil
    cursor.max = cursor.max ~= amount and cursor.max or nil
    call('ZREM', members, tag .. sortable(amount) .. place)
  end
end

local function include_range(tag, cursor, sign, from_time, from_sequence, to_time, to_sequence)
  local from = '[' .. cursor.measure .. position(from_time, from_sequence)
  local to = '(' .. cursor.measure .. position(to_time, to_sequence)
  for _, member in ipairs(call('ZRANGEBYLEX', members, from, to)) do
    include(tag, cursor, sign, number_after_tag(member), member:sub(9, 22), (read('<d', member, 23)))
  end
end

-- Makes a cursor cover the events after the time `start` and before a position.
local function move(tag, cursor, start, time, sequence)
  if start >= cursor.time or time <= cursor.start then
    if cursor.n > 0 then
      include_range(tag, cursor, -1, cursor.start, LAST, cursor.time, cursor.sequence)
    end
    cursor.time, cursor.sequence = start, LAST
  elseif start < cursor.start then
    include_range(tag, cursor, 1, start, LAST, cursor.start, LAST)
  elseif cursor.first and start >= cursor.first then
    include_range(tag, cursor, -1, cursor.start, LAST, start, LAST)
  end
  if is_before(time, sequence, cursor.time, cursor.sequence) then
    include_range(tag, cursor, -1, time, sequence, cursor.time, cursor.sequence)
  elseif state.time and not is_before(state.time, state.sequence, cursor.time, cursor.sequence) then
    include_range(tag, cursor, 1, cursor.time, cursor.sequence, time, sequence)
  end
  cursor.start, cursor.time, cursor.sequence = start, time, sequence
end

local function extreme(view, cursor)
  if cursor.n > 0 and not cursor[view.aggregate] then
    local low, high = '[' .. view.cursor, '(' .. view.cursor .. '\255\255'
    local found = view.aggregate == 'min' and call('ZRANGEBYLEX', members, low, high, 'LIMIT', '0', '1')
      or call('ZREVRANGEBYLEX', members, high, low, 'LIMIT', '0', '1')
    cursor[view.aggregate] = number_after_tag(found[1])
  end
  return cursor.n > 0 and cursor[view.aggregate] or nil
end

-- Computes a view for the record at a position. `amount` is nil if the record itself does not count.
local function aggregate(view, measure, time, sequence, amount)
  local start, own = time - view.seconds, amount and 1 or 0
  if not view.kind then
    local from, to = '[' .. measure .. position(start, LAST), '(' .. measure .. position(time, sequence)
    if view.aggregate == 'count' then
      return own + (state.time and call('ZLEXCOUNT', members, from, to) or 0)
    end
    local last = call('ZREVRANGEBYLEX', members, to, from, 'LIMIT', '0', '1')[1]
    return last and time - number_after_tag(last) or NAN
  end
  local cursor = state.cursors[view.cursor]
  if not cursor then
    cursor = { measure = measure, kind = view.kind, start = start, time = start, sequence = LAST, n = 0 }
    cursor.parts, cursor.values = view.kind == 'sum' and {} or nil, view.kind == 'distinct' and 0 or nil
    state.cursors[view.cursor] = cursor
  end
  if cursor.start ~= start or cursor.time ~= time or cursor.sequence ~= sequence then
    move(view.cursor, cursor, start, time, sequence)
  end
  if view.kind == 'distinct' then
    local is_known = amount and cursor.n > 0 and call('HEXISTS', hash, view.cursor .. pack('<d', amount)) == 1
    return cursor.values + (is_known and 0 or own)
  elseif view.kind == 'rank' then
    local best = extreme(view, cursor)
    return best and amount and math[view.aggregate](best, amount) or best or amount or NAN
  end
  local parts = { unpack(cursor.parts) }
  add_exactly(parts, (amount or 0) * SUM_SCALE)
  local count = view.aggregate == 'mean' and cursor.n + own or 1
  return count > 0 and math.max(-LARGEST, math.min(rounded_sum(parts) / count / SUM_SCALE, LARGEST)) or NAN
end

-- Adds an event to a measure, and to those of its cursors that cover it or end just before it.
local function add(measure, time, sequence, place, amount, additions)
  state.measures[measure] = state.measures[measure] or 0
  for tag, cursor in pairs(state.cursors) do
    if cursor.measure == measure and time > cursor.start then
      if cursor.time == time and cursor.sequence == sequence then
        cursor.sequence = sequence + 1
      end
      if amount and is_before(time, sequence, cursor.time, cursor.sequence) then
        include(tag, cursor, 1, time, place, amount, additions)
      end
    end
  end
  if amount then
    additions[#additions + 1] = '0'
    additions[#additions + 1] = measure .. place .. pack('<d', amount)
  end
  if not state.time or is_before(state.time, state.sequence, time, sequence) then
    state.time, state.sequence = time, sequence
  end
end

-- Copies a series of format 1, once. `state.measures` then has the number of its events.
local function import(measure, series)
  local scored = call('ZRANGE', series, 0, -1, 'WITHSCORES')
  for index = 1, #scored, 2 do
    local time, amount, additions = tonumber(scored[index + 1]), tonumber(scored[index]:match(':(.*):')), {}
    add(measure, time, index, position(time, index), amount, additions)
    call('ZADD', members, unpack(additions))
  end
  state.measures[measure] = #scored / 2
end

local function trim()
  local start = state.time - state.retention
  for tag, cursor in pairs(state.cursors) do
    if cursor.time <= start then
      move(tag, cursor, start, start, LAST)
      state.cursors[tag] = nil
    elseif cursor.start < start then
      move(tag, cursor, start, cursor.time, cursor.sequence)
    end
  end
  local stop = position(start, LAST)
  local expired = call('ZRANGEBYLEX', members, '[' .. LOG, '(' .. LOG .. stop)
  for _, member in ipairs(expired) do
    if call('HDEL', hash, member:sub(23)) == 0 then
      call('HDEL', hash, member:sub(23, 30))
    end
  end
  if #expired > 0 then
    call('ZREMRANGEBYLEX', members, '[' .. LOG, '(' .. LOG .. stop)
    for measure in pairs(state.measures) do
      call('ZREMRANGEBYLEX', members, '[' .. measure, '(' .. measure .. stop)
    end
  end
end

-- An event's answers are its content, time, sequence number and whether it reused an id, and then
-- a tag and a number for each view that it was given and each measure that it was offered to.
local ANSWERS_HEAD = '<c16dI6B'

local function is_same_record(answers, content, time, has_server_time, mode)
  local known_content, known_time = read(ANSWERS_HEAD, answers)
  if mode == WHAT_IF or known_content:sub(1, 2) ~= content:sub(1, 2) then
    return has_server_time or known_time == time
  end
  return known_content == content
end

local function count(group, event, first_key)
  local mode, has_server_time, id, content, time = event[1], event[2] == 1, event[3], event[4], event[5]
  members, hash = KEYS[first_key], KEYS[first_key + 1]
  local saved_state, same_id
  if call('EXISTS', members, hash) == 2 then
    saved_state, same_id = unpack(call('HMGET', hash, 'state', id))
  end
  if not saved_state then -- Redis may have evicted one of the two
    call('DEL', members, hash)
  end
  state = saved_state and cmsgpack.unpack(saved_state)
    or { next = FIRST_SEQUENCE, retention = 0, renewed_at = 0, cursors = {}, measures = {} }

  local amounts = {}
  for index = 1, #group.measures do
    amounts[index] = event[5 + index] == event[5 + index] and event[5 + index] or nil
  end
  for number, index in ipairs(group.released) do
    local measure, series = group.measures[index], first_key + 2 * number
    if not state.measures[measure] then
      import(measure, KEYS[series])
    end
    if state.measures[measure] > 0 and call('HEXISTS', KEYS[series + 1], event[6 + #group.measures]) == 1 then
      amounts[index] = nil -- it is among the imported events
    end
  end

  local field, answers, known = id, same_id, {}
  if same_id and not is_same_record(same_id, content, time, has_server_time, mode) then
    field = id .. content
    answers = call('HGET', hash, field)
  end
  local sequence, is_reused = state.next, same_id and 1 or 0
  if answers then
    local _, offset
    _, time, sequence, is_reused, offset = read(ANSWERS_HEAD, answers)
    for entry = offset, mode == WHAT_IF and 0 or #answers, 16 do
      known[answers:sub(entry, entry + 7)] = read('<d', answers, entry + 8)
    end
  elseif has_server_time and state.time then
    time = math.max(time, state.time)
  end

  local values, entries = {}, { answers or pack(ANSWERS_HEAD, content, time, sequence, is_reused) }
  for index, view in ipairs(group.views) do
    values[index] = known[view.tag] or NAN
    if not known[view.tag] and mode ~= FILL then
      local amount = view.has_current and amounts[view.measure] or nil
      values[index] = aggregate(view, group.measures[view.measure], time, sequence, amount)
      entries[#entries + 1] = pack('<c8d', view.tag, values[index])
    end
  end
  values[#values + 1] = is_reused

  local writes = {}
  if mode == ADD or mode == FILL then
    local place, additions = position(time, sequence), {}
    for index, measure in ipairs(group.measures) do
      if not known[measure] then
        add(measure, time, sequence, place, amounts[index], additions)
        entries[#entries + 1] = pack('<c8d', measure, 0)
      end
    end
    if not answers then
      state.next, field = sequence + 1, id
      additions[#additions + 1] = '0'
      additions[#additions + 1] = LOG .. place .. id .. content
    end
    if #additions > 0 then
      call('ZADD', members, unpack(additions))
    end
    writes = { field, table.concat(entries) }
    if same_id and not answers then
      writes[3], writes[4] = id .. same_id:sub(1, 16), same_id
    end
  end
  if state.time then -- or the key has no events
    local must_renew = group.retention > state.retention or now - state.renewed_at > state.retention / 16
    if must_renew then
      state.retention, state.renewed_at = math.max(state.retention, group.retention), now
    end
    if writes[1] and not answers and sequence % EVENTS_BETWEEN_TRIMS == EVENTS_BETWEEN_TRIMS - 1 then
      trim()
    end
    call('HSET', hash, 'state', cmsgpack.pack(state), unpack(writes))
    if must_renew then
      local seconds = string.format('%d', math.min(state.retention * 17 / 16 + 1, 1e9))
      call('EXPIRE', members, seconds)
      call('EXPIRE', hash, seconds)
    end
  end
  return pack(group.reply, unpack(values))
end

local results, offset, first_key = {}, 1, 1
while offset <= #ARGV[3] do
  local group = groups[ARGV[3]:byte(offset)]
  local event = { read(group.event, ARGV[3], offset + 1) }
  local is_counted, result = pcall(count, group, event, first_key)
  if not is_counted then
    if not string.find(type(result) == 'table' and result.err or result, 'WRONGTYPE') then
      error(result)
    end
    -- Something else wrote to this key. Its values are missing, and the other keys are unharmed.
    result = string.rep(pack('<d', NAN), #group.views + 1)
  end
  results[#results + 1], offset, first_key = result, event[#event], first_key + 2 + 2 * #group.released
end
return { shard_id, stored_call, lost_at, others_with_backlog, table.concat(results) }
