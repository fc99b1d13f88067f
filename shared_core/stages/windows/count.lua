-- `Store.count` in store.py, as one atomic step. ARGV is the events as JSON, `adds`, and MOST_A_SERIES.
-- Each event has two KEYS: a sorted set of "sequence:value:id" by time, and a hash from each id to that.
-- For a sum the hash also has a slide for each span: the total of the ranks that were last asked for, from
-- `start` up to `stop`. The next record pays only for what has entered or left, so a busy key cannot hold Redis.
local adds, most, results = ARGV[2] == '1', tonumber(ARGV[3]), {}

local function exact(number)
  return string.format('%.17g', number)
end

-- What rounding takes from `sum` is kept in `rest`, so that a value leaves as wholly as it entered.
local function include(slide, value)
  local sum = slide.sum + value
  local taken = sum - slide.sum
  slide.sum, slide.rest = sum, slide.rest + (slide.sum - (sum - taken)) + (value - taken)
  slide.peak = math.max(slide.peak, math.abs(sum))
end

local function include_ranks(slide, events, from, to)
  if from ~= to then
    for _, member in ipairs(redis.call('ZRANGE', events, math.min(from, to), math.max(from, to) - 1)) do
      include(slide, (from < to and 1 or -1) * tonumber(string.match(member, ':(.*):')))
    end
  end
end

local function slid(slide, events, start, stop)
  if slide and math.abs(start - slide.start) + math.abs(stop - slide.stop) < stop - start then
    include_ranks(slide, events, slide.stop, stop)
    include_ranks(slide, events, start, slide.start)
    slide.start, slide.stop = start, stop
    if slide.peak < 2 ^ 32 * math.abs(slide.sum) then -- else a huge value has left, with the digits
      return slide
    end
  end
  slide = { start = start, stop = stop, sum = 0, rest = 0, peak = 0 }
  include_ranks(slide, events, start, stop)
  return slide
end

local function add(events, index, slides, id, rank, at, value, keep)
  keep = math.max(keep, tonumber(redis.call('HGET', index, 'keep') or 0))
  local member = string.format('%015d:%s:%s', redis.call('HINCRBY', index, 'sequence', 1), exact(value), id)
  redis.call('ZADD', events, exact(at), member)
  redis.call('HSET', index, id, member, 'keep', exact(keep))
  local old = math.max(redis.call('ZCOUNT', events, '-inf', exact(at - keep)), redis.call('ZCARD', events) - most)
  for span, slide in pairs(slides) do
    if rank < slide.start then
      slide.start, slide.stop = slide.start + 1, slide.stop + 1
    elseif rank <= slide.stop then
      slide.stop = slide.stop + 1
      include(slide, value)
    end
    if slide.start < old then
      slide = slid(slide, events, old, math.max(slide.stop, old))
    end
    slide.start, slide.stop, slides[span] = slide.start - old, slide.stop - old, slide
  end
  if old > 0 then
    for _, gone in ipairs(redis.call('ZRANGE', events, 0, old - 1)) do
      redis.call('HDEL', index, string.match(gone, '[^:]*$'))
    end
    redis.call('ZREMRANGEBYRANK', events, 0, old - 1)
  end
  redis.call('EXPIRE', events, math.ceil(math.min(keep, 1e9)))
  redis.call('EXPIRE', index, math.ceil(math.min(keep, 1e9)))
end

for number, event in ipairs(cjson.decode(ARGV[1])) do
  local events, index = KEYS[2 * number - 1], KEYS[2 * number]
  local _, id, at, is_stamped, value, is_summed, spans, keep = unpack(event)
  local member, saved = unpack(redis.call('HMGET', index, id, 'slides'))
  local slides = saved and redis.call('EXISTS', events) == 1 and cmsgpack.unpack(saved) or {}
  local rank = member and redis.call('ZRANK', events, member)
  local stop, more = 0, 0
  if rank then
    stop, at = rank + 1, tonumber(redis.call('ZSCORE', events, member))
  else
    if is_stamped then
      at = math.max(at, tonumber(redis.call('ZRANGE', events, -1, -1, 'WITHSCORES')[2] or at))
    end
    stop, more = redis.call('ZCOUNT', events, '-inf', exact(at)), value ~= cjson.null and value or 0
  end
  local totals = {}
  for place, span in ipairs(spans) do
    local start = math.min(redis.call('ZCOUNT', events, '-inf', exact(at - span)), stop)
    local total = stop - start
    if is_summed then
      local slide = slid(slides[exact(span)], events, start, stop)
      slides[exact(span)] = slide
      total = slide.peak < math.huge and slide.sum + slide.rest or slide.sum
    end
    totals[place] = exact(total + more)
  end
  if adds and more ~= 0 then
    add(events, index, slides, id, stop, at, more, keep)
  end
  if is_summed and adds and (saved or more ~= 0) then
    redis.call('HSET', index, 'slides', cmsgpack.pack(slides))
  end
  results[number] = totals
end
return results
