-- Storing the validator's decisions, and what publishers and operators ask. The first decision
-- for a job id stands.

local ops = {}

local LANE_LIMIT = 4096 -- each run looks at every lane, and submitters choose `requires`
local TOMBSTONE_MS = 60000
local lane_count

local function receipt(job)
  local refusal = job.state == 'DENIED' and
    {code = job.code, message = job.message, violations = job.violations} or nil
  return {
    job_id = job.id, trace_id = job.trace, state = job.state, refusal = refusal,
    warnings = job.warnings,
  }
end

local function unstored(new, refusal)
  return {job_id = new.id, trace_id = new.trace, state = 'DENIED', refusal = refusal}
end

local function again(job, new)
  local told_by = job.digest and 'digest' or 'input'
  local same_payload = not job[told_by] or not new[told_by] or job[told_by] == new[told_by]
  if job.fingerprint == new.fingerprint and same_payload then
    if job.ended then tell('repeat', pack(job)) end
    return receipt(job)
  end
  count('duplicate_job_id')
  if call('SET', 'dispatch:contested:' .. job.id, 1, 'NX', 'PX', run.retention) then
    new.state, new.code, new.request = 'DENIED', 'duplicate_job_id', nil
    tell('turned_away', pack(new))
  end
  return unstored(new, {
    code = 'duplicate_job_id', message = 'a different job already has this id. Use a new one.',
  })
end

local function has_room(new)
  if state.waiting >= run.max_waiting then return false end
  if not new.requires or lanes[lane_of(new)] then return true end
  if not lane_count then
    lane_count = 0
    for _ in pairs(lanes) do lane_count = lane_count + 1 end
  end
  lane_count = lane_count + 1
  return lane_count <= LANE_LIMIT
end

-- The latest jobs of each topic, on which a new schema can be tried.
local SAMPLES, samples = 100, {}

local function keep_samples()
  for topic, ids in pairs(samples) do
    local key = 'dispatch:recent:' .. topic
    if call('LPUSH', key, unpack(ids, math.max(1, #ids - SAMPLES + 1))) > 2 * SAMPLES then
      call('LTRIM', key, 0, SAMPLES - 1)
    end
  end
end

local function store(job, refusal, tombstone)
  state.seq = state.seq + 1
  job.seq, job.created, job.attempts, job.state = state.seq, now, 0, 'PENDING'
  job.refusal, job.answered = nil, nil
  jobs[job.id] = job
  zset(INDEX, job.id, job.seq)
  if refusal then
    job.violations, job.idempotency = refusal.violations, nil
    return finish(job, 'DENIED', refusal.code, refusal.message, 'refused')
  end
  if job.idempotency then call('SET', ONCE .. job.idempotency, job.id) end
  if job.retry_of then ops.forget_letter({id = job.retry_of, actor = job.actor}) end
  save(job, 'admitted')
  job.digest, job.schema_digest = nil, nil -- they are in the evidence; `input` tells repeats apart
  if tombstone then
    job.ended_by = tombstone.actor
    return finish(job, 'CANCELLED', 'cancelled', tombstone.message)
  end
  samples[job.topic] = samples[job.topic] or {}
  table.insert(samples[job.topic], job.id)
  call('PERSIST', job.input)
  if job.original then call('PERSIST', job.original) end
  if job.deadline then zset(DEADLINES, job.id, job.deadline) end
  enqueue(job)
end

local function admit(new)
  local known = job_of(new.id)
  if known and known.state then return again(known, new) end
  local refusal = new.refusal
  local first = new.idempotency and call('GET', ONCE .. new.idempotency)
  first = first and job_of(first)
  if first and first.state then
    if new.answered then return receipt(first) end
    count('duplicate_idempotency_key')
    refusal = {
      code = 'duplicate_idempotency_key',
      message = 'job ' .. first.id .. ' was submitted with the same idempotency key',
    }
  elseif not refusal and not has_room(new) then
    count('overloaded')
    refusal = {code = 'overloaded', message = 'too many jobs are waiting for workers'}
  end
  -- Whoever is told may send the same id again. A dead letter stays the only one for its job.
  if refusal and new.answered and (refusal.code == 'overloaded' or new.retry_of) then
    return unstored(new, refusal)
  end
  local answered = new.answered
  store(new, refusal, known)
  return answered and receipt(new)
end

function ops.admit(new)
  local answered = new.answered
  local reply = admit(new)
  return answered and reply
end

function ops.withdraw(op)
  local job = job_of(op.id)
  local message = op.message or 'the job was cancelled'
  if not job and op.early then
    jobs[op.id] = {actor = op.actor, message = message}
    call('SET', JOB .. op.id, pack(jobs[op.id]), 'PX', TOMBSTONE_MS)
  end
  if not job or not job.state then return false end
  if job.ended then return {state = job.state, changed = false} end
  job.ended_by = op.actor
  abort(job, 'CANCELLED', 'cancelled', message)
  return {state = job.state, changed = true}
end

function ops.forget_letter(op)
  if call('DEL', LETTER .. op.id) == 0 then return false end
  zset(LETTERS, op.id, false)
  tell('letter_deleted', pack({id = op.id, actor = op.actor}))
  return true
end
