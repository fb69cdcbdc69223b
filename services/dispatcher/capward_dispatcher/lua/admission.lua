-- Storing the validator's decisions. The first decision for a job id stands.
--
-- The validator's copy of a payload expires soon unless a job claims it here, and is deleted at
-- once if the job is not stored, or is refused for lack of room or as a repeat.

local clock, jobs, lifecycle = require 'clock', require 'jobs', require 'lifecycle'
local outbox, queues, retention = require 'outbox', require 'queues', require 'retention'
local sorted, state, store = require 'sorted', require 'state', require 'store'
local keys = require('shared').keys
local admission = {}

local KEPT_REQUEST_CHARS = 16 * 1024 -- of a job that is refused for lack of room or as a repeat

local all_copies_exist = false

-- One call for the whole run, which nearly always spares one for each job.
function admission.check_copies(names)
  for first = 1, #names, store.CHUNK do
    local last = math.min(first + store.CHUNK - 1, #names)
    if redis.call('EXISTS', unpack(names, first, last)) <= last - first then return end
  end
  all_copies_exist = true
end

local function receipt(job)
  local refusal = job.state == 'DENIED'
    and {code = job.code, message = job.message, violations = job.violations} or nil
  return {
    job_id = job.id, trace_id = job.trace, state = lifecycle.shown_state(job), refusal = refusal,
    warnings = job.warnings,
  }
end

local function drop_copy(new, known)
  if new.input and new.input ~= (known and known.input) then store.expire(new.input, '0') end
end

local function unstored(new, refusal)
  return {job_id = new.id, trace_id = new.trace, state = 'DENIED', refusal = refusal}
end

local function again(job, new)
  drop_copy(new, job)
  local told_by = job.digest and 'digest' or 'input'
  local same_payload = not job[told_by] or not new[told_by] or job[told_by] == new[told_by]
  if job.fingerprint == new.fingerprint and same_payload then
    if job.ended then outbox.add('repeat', cmsgpack.pack(job)) end
    return receipt(job)
  end
  outbox.count('duplicate_job_id')
  if not store.get(keys.contested .. job.id) then
    store.set(keys.contested .. job.id, '1', jobs.retention)
    new.code, new.request = 'duplicate_job_id', nil
    outbox.add('turned_away', cmsgpack.pack(new))
  end
  return unstored(new, {
    code = 'duplicate_job_id', message = 'a different job already has this id. Use a new one.',
  })
end

local function create(job)
  state.seq = state.seq + 1
  job.seq, job.created, job.attempts, job.answered = state.seq, clock.now, 0, nil
  sorted.put(keys.index, job.id, job.seq)
end

local function deny(job, refusal)
  create(job)
  job.violations, job.idempotency, job.refusal = refusal.violations, nil, nil
  if refusal.code == 'overloaded' or refusal.code == 'duplicate_idempotency_key' then
    drop_copy(job)
    job.input = nil
    if job.request and #job.request > KEPT_REQUEST_CHARS then job.request = nil end
  end
  lifecycle.move(job, 'DENIED', refusal)
end

local function accept(job, early_cancel)
  create(job)
  if job.idempotency then store.set(keys.idempotency .. job.idempotency, job.id) end
  if job.retry_of then
    require('commands').delete_letter({id = job.retry_of, actor = job.actor})
  end
  lifecycle.move(job, 'PENDING')
  job.digest, job.schema_digest = nil, nil -- they are in the evidence; `input` tells repeats apart
  if early_cancel then
    early_cancel.id = job.id
    require('commands').cancel(early_cancel)
  else
    retention.add_sample(job)
  end
end

local function refusal_of(new, first)
  if first then
    outbox.count('duplicate_idempotency_key')
    local message = 'job ' .. first.id .. ' was submitted with the same idempotency key'
    return {code = 'duplicate_idempotency_key', message = message}
  end
  if new.refusal then return new.refusal end
  local message = queues.lack_of_room(new)
  if message then
    outbox.count('overloaded')
    return {code = 'overloaded', message = message}
  end
end

local function first_with_key(new)
  local id = new.idempotency and store.get(keys.idempotency .. new.idempotency)
  local first = id and jobs.get(id)
  return first and first.state and first
end

function admission.admit(op)
  local new = op.job
  local answered, known = new.answered, jobs.get(new.id)
  if known and known.state then
    local reply = again(known, new)
    return answered and reply
  end
  local first = first_with_key(new)
  if first and answered then
    drop_copy(new)
    return receipt(first)
  end
  local refusal = refusal_of(new, first)
  if refusal and answered and (refusal.code == 'overloaded' or new.retry_of) then
    drop_copy(new) -- the submitter may send this id again, and a dead letter stays the only one
    return unstored(new, refusal)
  elseif refusal then
    deny(new, refusal)
  elseif all_copies_exist or redis.call('EXISTS', new.input) == 1 then
    accept(new, known)
    if not known then return nil end -- Python knows the receipt of a job that simply waits
  else
    return 'copy_expired'
  end
  return answered and receipt(new)
end

return admission
