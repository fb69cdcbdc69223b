-- What falls due. `op.mark` is a moment before which every result has been applied. Timeouts
-- follow it, less the stretches in which it stood still, so an outage times nothing out.

local OUTAGE_MS = 2000 -- a longer step of the mark was no working time
local DUE_LIMIT = 512
local SWEEP_LIMIT, SWEEP_PAGE = 2048, 16 -- jobs in one tick; entries in one read
local SWEEP_LAG_MS = 250 -- a key's lifetime starts a little after its run's `now`
local more = false -- work is left for another run

local function due(key, until_ms, limit)
  flush(key)
  limit = limit or DUE_LIMIT
  local members = call('ZRANGEBYSCORE', key, '-inf', until_ms, 'LIMIT', 0, limit)
  more = more or #members == limit
  for _, member in ipairs(members) do zset(key, member, false) end
  return members
end

local function each_due_job(key, until_ms, action)
  local ids = due(key, until_ms)
  prefetch(ids)
  for _, id in ipairs(ids) do
    local job = job_of(id)
    if job and job.state and not job.ended then action(job) end
  end
end

local function past_deadline(job)
  abort(job, 'TIMEOUT', 'deadline_exceeded', 'the deadline passed')
end

-- The clock that timeouts follow, now. An outage that is under way will be taken off it whole.
local function working_time()
  local stalled = state.mark and now - state.mark > OUTAGE_MS
  return (stalled and state.mark or now) - state.paused
end

local function time_out(worker, mark)
  local open = held_by(worker)
  prefetch(open)
  worker.due = nil
  for _, id in ipairs(open) do
    local job = job_of(id)
    if job and is_open(job) then
      -- The second is later if it was sent in what turned out to be no outage.
      local at = math.max(job.due, job.sent + job.timeout - state.paused)
      if at > mark - state.paused then
        watch(worker, at)
      else
        close_attempt(job, false)
        retry_or_end(job, 'timeout')
      end
    end
  end
  place(worker)
end

local function follow(mark)
  local step = mark - (state.mark or mark)
  if step < 0 then return end
  if step > OUTAGE_MS then state.paused = state.paused + step end
  state.mark = mark
  each_due_job(DEADLINES, mark, past_deadline)
  for _, id in ipairs(due(TIMEOUTS, mark - state.paused)) do
    if worker_of(id) then time_out(worker_of(id), mark) end
  end
  for _, id in ipairs(due(SUSPECTS, mark)) do
    if worker_of(id) then convict(worker_of(id)) end
  end
end

local function sweep_one(id)
  local lifetime = unsaved_jobs[id] and -1 or call('PTTL', JOB .. id)
  if lifetime == -2 then
    zset(INDEX, id, false)
    zset(LETTERS, id, false)
    call('PEXPIRE', 'res:' .. id, 1) -- in case a worker wrote it after the outcome
  elseif lifetime >= 0 then
    zset(EXPIRIES, id, now + lifetime + 1)
  end
end

local function sweep()
  local room = SWEEP_LIMIT
  repeat
    local entries = due(EXPIRIES, now - SWEEP_LAG_MS, SWEEP_PAGE)
    for _, ids in ipairs(entries) do
      for id in ids:gmatch('[^ ]+') do
        sweep_one(id)
        room = room - 1
      end
    end
  until #entries < SWEEP_PAGE or room <= 0
end

-- Returns the outbox entries whose owners have run out of time, now leased to the caller.
function ops.tick(op)
  sweep()
  if op.mark > 0 then follow(op.mark) end
  each_due_job(DELAYS, now, function(job)
    job.retry_at = nil
    enqueue(job)
    save(job)
  end)
  flush(LEASES)
  local orphans = call('ZRANGEBYSCORE', LEASES, '-inf', now, 'LIMIT', 0, 64)
  for _, id in ipairs(orphans) do zset(LEASES, id, now + run.lease) end
  return orphans
end

function ops.clear(ids)
  for _, id in ipairs(ids) do
    hset(OUTBOX, id, false)
    zset(LEASES, id, false)
  end
end
