-- What workers say about their jobs. Only the assigned worker's word on an open attempt counts.

local UNDER_WAY = {PENDING = true, SCHEDULED = true, DISPATCHED = true, RUNNING = true}

local function assigned(report)
  local job = job_of(report.id)
  if not job or not is_open(job) or job.worker ~= report.sender then return nil end
  if report.attempt == job.trace .. '.' .. job.nonce then return job end
  local attempt, prefix = report.attempt or '', job.trace .. '.'
  -- The SDK's helpers for progress and cancels name no attempt.
  local unnamed = attempt == job.id or attempt:sub(1, #prefix) ~= prefix
  return report.kind ~= 'result' and unnamed and job or nil
end

local function stale(report)
  local answers = report.kind ~= 'progress' and not UNDER_WAY[report.state or '']
  if answers and free_closed(report.sender, (report.attempt or ''):match('[^.]*$')) then
    local job = job_of(report.id)
    if not job or job.ended then call('PEXPIRE', 'res:' .. report.id, run.retention) end
  else
    count('stale_attempt')
  end
end

-- Seal the result, or return why it cannot stand. The second value is `finish`'s `copied`.
local function seal(job, report)
  local verdict = report.verdict
  if verdict then
    job.output, job.output_digest = verdict.key, verdict.digest
    job.output_schema, job.output_warning = verdict.schema_digest, verdict.warning
    return verdict.refusal
  end
  if not report.stored then return nil end
  local source, sealed = 'res:' .. job.id, 'output:' .. job.id .. ':raw' -- no digest ends so
  local size = redis.pcall('STRLEN', source)
  if type(size) == 'table' then
    return {code = 'payload_not_json', message = 'the result is not a Redis string'}
  elseif size > run.payload_bytes then
    local message = 'the result has ' .. size .. ' bytes; the limit is 2 MiB'
    return {code = 'payload_too_large', message = message}
  elseif call('PEXPIRE', source, retention) == 1 then
    call('COPY', source, sealed, 'REPLACE')
    job.output = sealed
    return nil, true
  else
    job.output_warning = {code = 'payload_missing', message = 'nothing was stored at its result_ptr'}
  end
end

local function on_result(job, report)
  local said = report.state
  if run.fails_over and said == 'SUCCEEDED' and report.stored and not report.verdict
    and call('EXISTS', 'res:' .. job.id) == 0 then -- it may have gone with the last primary
    close_attempt(job, true)
    return retry_or_end(job, 'payload_missing', 'nothing is stored at its result_ptr')
  end
  if said == 'SUCCEEDED' and job.checked and not report.fault and not report.verdict then
    return job.topic -- the validator has to see the output first
  end
  close_attempt(job, true)
  job.execution_ms, job.artifacts = report.execution_ms, report.artifacts
  if said == 'SUCCEEDED' then
    local fault, copied = report.fault, false
    if not fault then fault, copied = seal(job, report) end
    if not fault then return finish(job, 'SUCCEEDED', nil, nil, nil, copied) end
    job.violations = fault.violations
    finish(job, 'FAILED', fault.code, fault.message)
  elseif said == 'FAILED_RETRYABLE' then
    retry_or_end(job, report.code or 'worker_failed', report.message, true)
  elseif said == 'TIMEOUT' and job.deadline and job.deadline <= now then
    finish(job, 'TIMEOUT', 'deadline_exceeded', 'the deadline passed')
  elseif said == 'TIMEOUT' then
    retry_or_end(job, 'timeout', report.message)
  elseif said == 'CANCELLED' then
    finish(job, 'CANCELLED', 'cancelled', report.message or 'the worker gave the job up')
  else
    finish(job, 'FAILED', report.code or 'worker_failed', report.message or 'the worker failed')
  end
end

function ops.report(report)
  local job = assigned(report)
  if not job then return stale(report) end
  if report.kind == 'cancel' then
    report.state = 'CANCELLED'
  elseif report.kind == 'progress' or UNDER_WAY[report.state] then
    job.state = 'RUNNING'
    job.progress = {percent = report.percent or 0, message = report.message, step_id = report.step}
    return save(job, 'progress')
  end
  return on_result(job, report)
end

-- A job that certainly did not reach its worker has had no attempt.
function ops.unsent(op)
  local worker = worker_of(op.worker)
  if not worker then return end
  flush(HELD .. worker.id)
  local entry = call('HGET', HELD .. worker.id, op.nonce)
  if not entry or tonumber(entry) then
    free_closed(worker.id, op.nonce)
    return
  end
  local job = job_of(entry:sub(2))
  if job.state ~= 'DISPATCHED' then return end
  if op.deaf then worker.deaf = now end
  close_attempt(job, true)
  job.state, job.attempts = 'PENDING', job.attempts - 1
  enqueue(job)
  save(job, 'attempt_ended', 'not_delivered')
end
