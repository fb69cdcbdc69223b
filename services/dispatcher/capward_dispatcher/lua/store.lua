-- The files in this folder are joined into one script, which makes every change of job state.
-- This part reads and writes. A record is read once, and writes are gathered and sent last,
-- so that a batch costs a few commands per key rather than several per job.

local call, pack, unpack_record = redis.call, cmsgpack.pack, cmsgpack.unpack
local run = unpack_record(ARGV[1])
local now, retention = run.now, string.format('%d', run.retention)

local JOB, LANE, FREE, HELD = 'job:', 'dispatch:lane:', 'dispatch:free:', 'dispatch:held:'
local ONCE, LETTER, LETTERS = 'dispatch:once:', 'dlq:entry:', 'dlq:index'
local STATE, LANES, WORKERS = 'dispatch:state', 'dispatch:lanes', 'dispatch:workers'
local OUTBOX, LEASES, BROKERS = 'dispatch:outbox', 'dispatch:leases', 'dispatch:brokers'
local INDEX, EXPIRIES, SUSPECTS = 'dispatch:index', 'dispatch:expiries', 'dispatch:suspects'
local TIMEOUTS, DEADLINES, DELAYS = 'dispatch:timeouts', 'dispatch:deadlines', 'dispatch:delays'

local CHUNK = 2000 -- arguments in one command; even, and well within Lua's stack

local function in_chunks(command, key, arguments)
  for first = 1, #arguments, CHUNK do
    local last = math.min(first + CHUNK - 1, #arguments)
    if key then
      call(command, key, unpack(arguments, first, last))
    else
      call(command, unpack(arguments, first, last))
    end
  end
end

-- Writes to sorted sets and hashes, by key and member. A value of false removes the member.
local sorted_writes, hash_writes = {}, {}

local function gatherer(writes)
  return function(key, member, value)
    local members = writes[key]
    if members then members[member] = value else writes[key] = {[member] = value} end
  end
end
local zset, hset = gatherer(sorted_writes), gatherer(hash_writes)

-- Call this before reading a key that the run may have written.
local function flush(key)
  local sorted = sorted_writes[key]
  local members = sorted or hash_writes[key]
  if not members then return end
  local added, removed, n = {}, {}, 0
  for member, value in pairs(members) do
    if value == false then
      removed[#removed + 1] = member
    elseif sorted then
      added[n + 1], added[n + 2], n = value, member, n + 2
    else
      added[n + 1], added[n + 2], n = member, value, n + 2
    end
  end
  in_chunks(sorted and 'ZREM' or 'HDEL', key, removed)
  in_chunks(sorted and 'ZADD' or 'HSET', key, added)
  sorted_writes[key], hash_writes[key] = nil, nil
end

local function record_at(key, default)
  local text = call('GET', key)
  return text and unpack_record(text) or default, text
end

-- seq orders jobs, turn orders workers; mark and paused make the clock that timeouts follow.
local state, state_text = record_at(STATE, {seq = 0, turn = 0, waiting = 0, paused = 0, doubt = 0})
-- Each lane with waiting jobs, and the rank of its first.
local lanes, lanes_changed = record_at(LANES, {}), false

local jobs, unsaved_jobs = {}, {} -- by id; a job is text until it is needed, false if absent

local function prefetch(ids)
  for first = 1, #ids, CHUNK do
    local keys, wanted = {}, {}
    for i = first, math.min(first + CHUNK - 1, #ids) do
      if jobs[ids[i]] == nil then
        keys[#keys + 1], wanted[#wanted + 1] = JOB .. ids[i], ids[i]
      end
    end
    if #keys > 0 then
      for i, text in ipairs(call('MGET', unpack(keys))) do jobs[wanted[i]] = text end
    end
  end
end

local function job_of(id)
  local job = jobs[id]
  if job == nil then job = call('GET', JOB .. id) end
  if type(job) == 'string' then job = unpack_record(job) end
  jobs[id] = job
  return job
end

local workers, unsaved_workers = {}, {}

local function worker_of(id)
  local worker = workers[id]
  if worker == nil then
    local text = call('HGET', WORKERS, id)
    worker = text and unpack_record(text)
    workers[id] = worker
  end
  return worker
end

-- What Python must record and announce: each event's kind, packed job and code. Lua hashes every
-- string that it makes, and table.concat makes many, so the packed jobs stay strings in a list.
local kinds, texts, codes, counts = {}, {}, {}, {}
local placed = {} -- packed jobs that are sent only after a question to the evaluator

local function count(code) counts[code] = (counts[code] or 0) + 1 end

local function tell(kind, text, code)
  local n = #kinds + 1
  kinds[n], texts[n], codes[n] = kind, text, code or ''
end

-- Every change to a job ends here. With a kind, it is also told as the job stands now.
local function save(job, kind, code)
  job.updated = now
  local text = pack(job)
  unsaved_jobs[job.id] = text
  if kind then tell(kind, text, code) end
end

local function write_everything()
  local lasting = {}
  for id, text in pairs(unsaved_jobs) do
    if jobs[id].ended then
      call('SET', JOB .. id, text, 'PX', retention)
    else
      lasting[#lasting + 1] = JOB .. id
      lasting[#lasting + 1] = text
    end
  end
  in_chunks('MSET', nil, lasting)
  for id in pairs(unsaved_workers) do hset(WORKERS, id, workers[id] and pack(workers[id])) end
  for key in pairs(sorted_writes) do flush(key) end
  for key in pairs(hash_writes) do flush(key) end
  if lanes_changed then call('SET', LANES, pack(lanes)) end
  local text = pack(state)
  if text ~= state_text then call('SET', STATE, text) end
end
