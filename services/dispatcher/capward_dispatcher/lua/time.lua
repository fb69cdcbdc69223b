-- What falls due. `op.mark` is a moment before which every result has been applied. Timeouts
-- follow it, less the stretches in which it stood still, so an outage times nothing out.

local OUTAGE_MS = 2000 -- a longer step of the mark was no working time
local DUE_LIMIT = 512
local more = false -- work is left for another run

local function due(key, until_ms)
  flush(key)
  local members = call('ZRANGEBYSCORE', key, '-inf', until_ms, 'LIMIT', 0, DUE_LIMIT)
  more = more or #members == DUE_LIMIT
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

local function follow(mark)
  local step = mark - (state.mark or mark)
  if step < 0 then return end
  if step > OUTAGE_MS then state.paused = state.paused + step end
  state.mark = mark
  each_due_job(DEADLINES, mark, past_deadline)
  each_due_job(TIMEOUTS, mark - state.paused, function(job)
    local left = job.sent + job.timeout - mark -- it was sent in what turned out to be no outage
    if left > 0 then return zset(TIMEOUTS, job.id, mark - state.paused + left) end
    close_attempt(job, false)
    retry_or_end(job, 'timeout')
  end)
  for _, id in ipairs(due(SUSPECTS, mark)) do
    if worker_of(id) then convict(worker_of(id)) end
  end
end

local function sweep()
  for _, id in ipairs(due(EXPIRIES, now - 1)) do
    local lifetime = unsaved_jobs[id] and -1 or call('PTTL', JOB .. id)
    if lifetime == -2 then
      zset(INDEX, id, false)
      zset(LETTERS, id, false)
      call('PEXPIRE', 'res:' .. id, 1) -- in case a worker wrote it after the outcome
    elseif lifetime >= 0 then
      zset(EXPIRIES, id, now + lifetime + 1)
    end
  end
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
