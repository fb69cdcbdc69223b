-- A job's moves.
--
--   PENDING    -> DISPATCHED, CANCELLED, TIMEOUT, DENIED
--   DISPATCHED -> RUNNING, and all that RUNNING leads to
--   RUNNING    -> PENDING (another attempt), SUCCEEDED, FAILED, CANCELLED, TIMEOUT
--
-- A job that has `ended` never changes again.

local URGENCY = {[0] = 1, 1, 2, 0} -- by CAP priority: none, interactive, batch, critical
local JOBS = 2 ^ 48
local FIRST_DELAY_MS, LONGEST_DELAY_MS = 500, 60000

local shrunk = {} -- lanes that lost a job from the middle
local unstored_lanes = {} -- those that began in this run
local ended = {} -- ids

-- Jobs that end together share an entry in EXPIRIES: their ids, with spaces between.
local SWEPT_TOGETHER = 64

local function note_expiries()
  for first = 1, #ended, SWEPT_TOGETHER do
    local last = math.min(first + SWEPT_TOGETHER - 1, #ended)
    zset(EXPIRIES, table.concat(ended, ' ', first, last), now + run.retention)
  end
end

local function is_open(job) return job.state == 'DISPATCHED' or job.state == 'RUNNING' end

local function lane_of(job)
  return job.requires and job.topic .. '\n' .. table.concat(job.requires, '\n') or job.topic
end

local function turn_of(job) return URGENCY[job.priority or 0] * JOBS + job.seq end

local function enqueue(job)
  local lane, turn = lane_of(job), turn_of(job)
  zset(LANE .. lane, job.id, turn)
  if not lanes[lane] then unstored_lanes[lane] = true end
  if not lanes[lane] or turn < lanes[lane] then lanes[lane], lanes_changed = turn, true end
  state.waiting = state.waiting + 1
end

local function dequeue(job)
  if job.retry_at then
    zset(DELAYS, job.id, false)
    job.retry_at = nil
  else
    local lane = lane_of(job)
    zset(LANE .. lane, job.id, false)
    shrunk[lane] = true
    state.waiting = state.waiting - 1
  end
end

local function dead_letter(job)
  local entry = cjson.encode({
    job_id = job.id, topic = job.topic or '', status = job.state, reason = job.message or '',
    reason_code = job.code, last_state = job.last_state, attempts = job.attempts,
    created_at = run.time,
  })
  call('SET', LETTER .. job.id, entry, 'PX', run.retention)
  state.seq = state.seq + 1
  zset(LETTERS, job.id, state.seq)
end

-- The job must be out of its lane, with no open attempt. `copied` says that the worker's result
-- and the sealed copy have their lifetimes already.
local function finish(job, final, code, message, kind, copied)
  job.last_state, job.state, job.ended = job.state, final, true
  job.code, job.message = code, message
  job.sent, job.timeout, job.due, job.retries, job.checked = nil, nil, nil, nil, nil
  if job.original then call('PEXPIRE', job.original, retention) end
  if job.input then call('PEXPIRE', job.input, retention) end
  if not copied then
    if job.output then call('PEXPIRE', job.output, retention) end
    if job.worker then call('PEXPIRE', 'res:' .. job.id, retention) end
  end
  if job.idempotency then call('PEXPIRE', ONCE .. job.idempotency, retention) end
  if job.deadline then zset(DEADLINES, job.id, false) end
  ended[#ended + 1] = job.id
  if final ~= 'SUCCEEDED' and final ~= 'CANCELLED' and code ~= 'duplicate_idempotency_key' then
    dead_letter(job)
  end
  save(job, kind or 'outcome')
end

-- End a job that has not ended, wherever it is.
local function abort(job, final, code, message)
  if is_open(job) then close_attempt(job, false) else dequeue(job) end
  finish(job, final, code, message)
end

local LAST_WORDS = {
  timeout = 'the worker did not answer within the topic\'s timeout_seconds',
  worker_lost = 'the worker went away without answering',
  worker_revoked = 'the worker was revoked while it ran the job',
  delivery_unknown = 'the job may or may not have reached the worker',
}

-- After an attempt has been closed without a result that stands.
local function retry_or_end(job, code, message, delayed)
  message = message or LAST_WORDS[code] or 'the worker asked for another attempt'
  if job.attempts <= job.retries then
    job.state = 'PENDING'
    job.progress = nil
    if delayed then
      job.retry_at = now + math.min(FIRST_DELAY_MS * 2 ^ (job.attempts - 1), LONGEST_DELAY_MS)
      zset(DELAYS, job.id, job.retry_at)
    else
      enqueue(job)
    end
    save(job, 'attempt_ended', code)
  elseif code == 'timeout' then
    finish(job, 'TIMEOUT', code, message)
  elseif job.retries > 0 then
    local summary = job.attempts .. ' attempts failed. The last: ' .. code .. ': ' .. message
    finish(job, 'FAILED', 'retries_exhausted', summary)
  else
    finish(job, 'FAILED', code == 'worker_lost' and 'delivery_unknown' or code, message)
  end
end
