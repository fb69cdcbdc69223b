-- Format 1 to 2: jobs that wait for a retry get a state of their own, queues are indexed by topic,
-- and workers leave their groups, which the dispatcher defines anew when it sees the fleet.

local call, pack = redis.call, cmsgpack.pack
local PAGE, CURSOR = 1000, 'dispatch:migrated'

local function digits(number) return string.format('%d', number) end

-- A damaged record is left as it is, for the dispatcher to set aside.
local function decode(text)
  local ok, record = pcall(cmsgpack.unpack, text)
  return ok and type(record) == 'table' and record
end

local start = tonumber(call('GET', CURSOR) or 0)
local delayed = call('ZRANGE', 'dispatch:delays', digits(start), digits(start + PAGE - 1))
for _, id in ipairs(delayed) do
  local text = call('GET', 'job:' .. id)
  local job = text and decode(text)
  if job and job.state == 'PENDING' then
    job.state = 'DELAYED'
    call('SET', 'job:' .. id, pack(job))
  end
end
if #delayed == PAGE then
  call('SET', CURSOR, digits(start + PAGE))
  return true
end

local lanes = call('GET', 'dispatch:lanes')
for name in pairs(lanes and decode(lanes) or {}) do
  local topic, key = name:match('[^\n]*'), 'dispatch:lane:' .. name
  local rank = call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]
  if rank then
    call('ZADD', 'dispatch:topic_queues:' .. topic, rank, name)
    call('HINCRBY', 'dispatch:waiting', topic, digits(call('ZCARD', key)))
    call('RENAME', key, 'dispatch:queue:' .. name)
  end
end

local workers = call('HGETALL', 'dispatch:workers')
for i = 1, #workers, 2 do
  local worker = decode(workers[i + 1])
  if worker then
    if worker.listed then call('DEL', 'dispatch:free:' .. worker.listed) end
    worker.deaf, worker.crew, worker.listed = nil, nil, nil
    call('HSET', 'dispatch:workers', workers[i], pack(worker))
  end
end

local text = call('GET', 'dispatch:state')
if text then
  local state = decode(text)
  state.woken, state.clock, state.rewound = {}, state.mark or 0, 0
  call('SET', 'dispatch:state', pack(state))
end
call('DEL', 'dispatch:lanes', CURSOR)
