-- Implements `Store.count` (see store.py) as one atomic step.
--
-- ARGV holds the events as JSON, `add_events` and MAX_EVENTS_PER_SERIES. Each event has two KEYS:
-- a sorted set of "sequence:value:id" members ordered by time, and a hash from each id to its member.
--
-- For a sum, the hash also holds a "slide" for each span: the running total of the ranks that were
-- last queried, from `start` up to `stop`. The next record reads only the events that have entered
-- or left that range, so a busy key cannot block Redis.
local add_events, max_events, results = ARGV[2] == '1', tonumber(ARGV[3]), {}

local function format_exact(number)
  return string.format('%.17g', number)
end

-- Compensated summation: `rest` holds the rounding error of `sum`, so that subtracting a value
-- later removes exactly what was added.
local function include(slide, value)
  local sum = slide.sum + value
  local absorbed = sum - slide.sum
  slide.sum, slide.rest = sum, slide.rest + (slide.sum - (sum - absorbed)) + (value - absorbed)
  slide.peak = math.max(slide.peak, math.abs(sum))
end

local function include_ranks(slide, events, from, to)
  if from ~= to then
    for _, member in ipairs(redis.call('ZRANGE', events, math.min(from, to), math.max(from, to) - 1)) do
      include(slide, (from < to and 1 or -1) * tonumber(string.match(member, ':(.*):')))
    end
  end
end

local function slide_to(slide, events, start, stop)
  if slide and math.abs(start - slide.start) + math.abs(stop - slide.stop) < stop - start then
    include_ranks(slide, events, slide.stop, stop)
    include_ranks(slide, events, start, slide.start)
    slide.start, slide.stop = start, stop
    -- If a huge value has left the window, the sum has lost precision and is recomputed below.
    if slide.peak < 2 ^ 32 * math.abs(slide.sum) then
      return slide
    end
  end
  slide = { start = start, stop = stop, sum = 0, rest = 0, peak = 0 }
  include_ranks(slide, events, start, stop)
  return slide
end

local function add(events, index, slides, id, rank, time, value, retention)
  retention = math.max(retention, tonumber(redis.call('HGET', index, 'keep') or 0))
  local member = string.format('%015d:%s:%s', redis.call('HINCRBY', index, 'sequence', 1), format_exact(value), id)
  redis.call('ZADD', events, format_exact(time), member)
  redis.call('HSET', index, id, member, 'keep', format_exact(retention))
  local dropped = math.max(
    redis.call('ZCOUNT', events, '-inf', format_exact(time - retention)),
    redis.call('ZCARD', events) - max_events
  )
  for span, slide in pairs(slides) do
    if rank < slide.start then
      slide.start, slide.stop = slide.start + 1, slide.stop + 1
    elseif rank <= slide.stop then
      slide.stop = slide.stop + 1
      include(slide, value)
    end
    if slide.start < dropped then
      slide = slide_to(slide, events, dropped, math.max(slide.stop, dropped))
    end
    slide.start, slide.stop, slides[span] = slide.start - dropped, slide.stop - dropped, slide
  end
  if dropped > 0 then
    for _, dropped_member in ipairs(redis.call('ZRANGE', events, 0, dropped - 1)) do
      redis.call('HDEL', index, string.match(dropped_member, '[^:]*$'))
    end
    redis.call('ZREMRANGEBYRANK', events, 0, dropped - 1)
  end
  redis.call('EXPIRE', events, math.ceil(math.min(retention, 1e9)))
  redis.call('EXPIRE', index, math.ceil(math.min(retention, 1e9)))
end

local function count(event, events, index)
  local _, id, time, has_server_time, value, is_summed, spans, retention = unpack(event)
  local member, saved_slides = unpack(redis.call('HMGET', index, id, 'slides'))
  local slides = saved_slides and redis.call('EXISTS', events) == 1 and cmsgpack.unpack(saved_slides) or {}
  local rank = member and redis.call('ZRANK', events, member)
  local stop, increment = 0, 0
  if rank then
    stop, time = rank + 1, tonumber(redis.call('ZSCORE', events, member))
  else
    if has_server_time then
      time = math.max(time, tonumber(redis.call('ZRANGE', events, -1, -1, 'WITHSCORES')[2] or time))
    end
    stop, increment = redis.call('ZCOUNT', events, '-inf', format_exact(time)), value ~= cjson.null and value or 0
  end
  local totals = {}
  for position, span in ipairs(spans) do
    local start = math.min(redis.call('ZCOUNT', events, '-inf', format_exact(time - span)), stop)
    local total = stop - start
    if is_summed then
      local slide = slide_to(slides[format_exact(span)], events, start, stop)
      slides[format_exact(span)] = slide
      total = slide.peak < math.huge and slide.sum + slide.rest or slide.sum
    end
    totals[position] = format_exact(total + increment)
  end
  if add_events and increment ~= 0 then
    add(events, index, slides, id, stop, time, increment, retention)
  end
  if is_summed and add_events and (saved_slides or increment ~= 0) then
    redis.call('HSET', index, 'slides', cmsgpack.pack(slides))
  end
  return totals
end

for number, event in ipairs(cjson.decode(ARGV[1])) do
  local is_counted, result = pcall(count, event, KEYS[2 * number - 1], KEYS[2 * number])
  if not is_counted then
    if not string.find(type(result) == 'table' and result.err or result, 'WRONGTYPE') then
      error(result)
    end
    -- Something else wrote to this key. Its totals are missing, and the other keys are unharmed.
    result = {}
    for position in ipairs(event[7]) do
      result[position] = 'nan'
    end
  end
  results[number] = result
end
return { shard_id, stored_call, lost_at, others_with_backlog, results }
