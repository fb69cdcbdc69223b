-- What workers say about their jobs. Only the assigned worker's word on an open attempt counts.

local attempts, clock, jobs = require 'attempts', require 'clock', require 'jobs'
local lifecycle, outbox, run = require 'lifecycle', require 'outbox', require 'run'
local shared, slots, store = require 'shared', require 'slots', require 'store'
local keys, move = shared.keys, lifecycle.move
local reports = {}

local UNDER_WAY = {PENDING = true, SCHEDULED = true, DISPATCHED = true, RUNNING = true}

local function is_about(job, report)
  if not lifecycle.holds(job, 'slot') or job.worker ~= report.sender then return false end
  if report.attempt == job.trace .. '.' .. job.nonce then return true end
  local attempt, prefix = report.attempt or '', job.trace .. '.'
  -- The SDK's helpers for progress and cancels name no attempt.
  return report.kind ~= 'result' and (attempt == job.id or attempt:sub(1, #prefix) ~= prefix)
end

-- An answer to a closed attempt gives its slot back, and so does one for a job that is gone.
local function on_stale(job, report)
  if report.kind == 'progress' or UNDER_WAY[report.state or ''] then
    return outbox.count('stale_attempt')
  end
  local is_live = job and job.state and not job.ended
  if not is_live then store.expire(keys.result .. report.id, jobs.retention) end
  local worker, nonce = slots.worker(report.sender), (report.attempt or ''):match('[^.]*$')
  local holder, is_closed
  if worker then holder, is_closed = slots.holder(worker, nonce) end
  if is_closed then
    slots.free_closed(worker, nonce)
  elseif holder == report.id and not is_live then
    slots.free(worker, nonce)
  else
    outbox.count('stale_attempt')
  end
end

local function fail(job, refusal)
  job.violations = refusal.violations
  move(job, 'FAILED', refusal)
end

-- For a topic without an output schema: copy the result to where its worker cannot change it.
local function keep_output(job)
  local source = keys.result .. job.id
  local size = redis.pcall('STRLEN', source)
  if type(size) == 'table' then
    return fail(job, {code = 'payload_not_json', message = 'the result is not a Redis string'})
  elseif size > shared.limits.payload_bytes then
    local message = 'the result has ' .. size .. ' bytes; the limit is 2 MiB'
    return fail(job, {code = 'payload_too_large', message = message})
  elseif size > 0 or redis.call('EXISTS', source) == 1 then
    job.output = keys.output .. job.id .. ':raw' -- no digest ends so
    store.copy(source, job.output)
  else
    local message = 'nothing was stored at its result_ptr'
    job.output_warning = {code = 'payload_missing', message = message}
  end
  move(job, 'SUCCEEDED')
end

local function on_success(job, report)
  if run.fails_over and report.stored and redis.call('EXISTS', keys.result .. job.id) == 0 then
    local message = 'nothing is stored at its result_ptr' -- it may have gone with the last primary
    attempts.retry_or_end(job, {code = 'payload_missing', message = message})
  elseif report.fault then
    fail(job, report.fault)
  elseif job.checked then
    move(job, 'VALIDATING')
  elseif report.stored then
    keep_output(job)
  else
    move(job, 'SUCCEEDED')
  end
end

function reports.apply(op)
  local report = op.report
  local job, said, message = jobs.get(report.id), report.state, report.message
  if not is_about(job, report) then return on_stale(job, report) end
  if report.kind == 'cancel' then
    said = 'CANCELLED'
  elseif report.kind == 'progress' or UNDER_WAY[said] then
    job.progress = {percent = report.percent or 0, message = message, step_id = report.step}
    return move(job, 'RUNNING')
  end
  job.execution_ms = report.execution_ms
  if job.artifacts or report.artifacts then job.artifacts = report.artifacts end
  local code = report.code or 'worker_failed'
  if said == 'SUCCEEDED' then
    on_success(job, report)
  elseif said == 'FAILED_RETRYABLE' then
    attempts.retry_or_end(job, {code = code, message = message, delayed = true})
  elseif said == 'TIMEOUT' and job.deadline and job.deadline <= clock.now then
    attempts.miss_deadline(job, {})
  elseif said == 'TIMEOUT' then
    attempts.retry_or_end(job, {code = 'timeout', message = message})
  elseif said == 'CANCELLED' then
    move(job, 'CANCELLED', {code = 'cancelled', message = message or 'the worker gave the job up'})
  else
    move(job, 'FAILED', {code = code, message = message or 'the worker failed'})
  end
end

-- The validator's word on a result.
function reports.apply_verdict(op)
  local job, verdict = jobs.get(op.id), op.verdict
  if not lifecycle.holds(job, 'validation') or job.nonce ~= op.nonce then return end
  if verdict.key and redis.call('EXISTS', verdict.key) == 0 then return end -- expired; ask again
  job.output, job.output_digest = verdict.key, verdict.digest
  job.output_schema, job.output_warning = verdict.schema_digest, verdict.warning
  if not verdict.refusal then return move(job, 'SUCCEEDED') end
  outbox.count(verdict.refusal.code)
  fail(job, verdict.refusal)
end

-- A job that certainly did not reach its worker has had no attempt.
function reports.undo_send(op)
  local worker = slots.worker(op.worker)
  if not worker then return end
  local id, is_closed = slots.holder(worker, op.nonce)
  if is_closed then return slots.free_closed(worker, op.nonce) end
  local job = id and jobs.get(id)
  if not job or job.state ~= 'DISPATCHED' then return end
  if op.unreachable then worker.unreachable_at = worker.heartbeat_at end -- until its next one
  job.attempts = job.attempts - 1
  move(job, 'PENDING', {code = 'not_delivered'})
end

return reports
