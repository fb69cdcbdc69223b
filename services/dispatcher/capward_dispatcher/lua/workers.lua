-- What the fleet's snapshots mean for attempts.
--
-- An attempt is never given up on telemetry alone. Its worker becomes a suspect, and is dealt
-- with only after every result that was sent before that moment has been applied.

local ORDER_MS = 2000 -- for this long, a replica with an older view cannot undo a newer one's

local function forget(worker)
  worker.crew = nil
  place(worker)
  hash_writes[HELD .. worker.id] = nil
  call('DEL', HELD .. worker.id)
  zset(SUSPECTS, worker.id, false)
  zset(TIMEOUTS, worker.id, false)
  workers[worker.id] = false
end

local function lose_attempts(worker, sent_by, code, keeps_slots)
  for _, id in ipairs((held_by(worker))) do
    local job = job_of(id)
    if job and job.sent <= sent_by then
      close_attempt(job, not keeps_slots)
      retry_or_end(job, code)
    end
  end
end

local function suspect(worker, why, sent_by)
  worker.suspect = {why = why, sent_by = sent_by}
  zset(SUSPECTS, worker.id, now)
end

local function free_closed_before(worker, moment)
  if worker.closed == 0 then return end
  local _, closed = held_by(worker)
  for nonce, closed_at in pairs(closed) do
    if closed_at < moment then
      worker.closed = worker.closed - 1
      free_slot(worker, nonce)
    end
  end
end

local function convict(worker)
  local charge = worker.suspect
  worker.suspect = nil
  if charge then
    local code = charge.why == 'idle' and 'delivery_unknown' or 'worker_lost'
    local sent_by = charge.why == 'absent' and math.huge or charge.sent_by -- it is forgotten below
    lose_attempts(worker, sent_by, code, charge.why == 'dead')
    if charge.why == 'restarted' then free_closed_before(worker, charge.sent_by) end
  end
  if charge and charge.why == 'absent' then forget(worker) else place(worker) end
end

local function when_idle(worker, op)
  free_closed_before(worker, op.beat)
  local doubt = math.max(worker.doubt, state.doubt)
  if doubt > worker.settled and op.idle_before > doubt then
    worker.settled = doubt
    if worker.load > 0 and not worker.suspect then suspect(worker, 'idle', doubt) end
  end
end

local function when_live(worker, op)
  if worker.suspect and (worker.suspect.why == 'dead' or worker.suspect.why == 'absent') then
    worker.suspect, worker.settled = nil, 0
    zset(SUSPECTS, worker.id, false)
  end
  worker.crew, worker.slots = op.crew ~= '' and op.crew or nil, op.slots
  worker.doubt = math.max(worker.doubt, op.hello)
  if worker.deaf and op.beat > worker.deaf then worker.deaf = nil end
  if op.idle then when_idle(worker, op) end
  if op.instance ~= '' then
    local restarted = worker.instance and worker.instance ~= op.instance
    worker.instance = op.instance
    if restarted and worker.load > 0 then suspect(worker, 'restarted', op.beat) end
  end
end

-- op.state is live, dead, revoked or absent.
function ops.worker(op)
  local worker = worker_of(op.id)
  if not worker then
    if op.state ~= 'live' then return end
    worker = {id = op.id, load = 0, closed = 0, turn = 0, doubt = 0, settled = 0}
    workers[op.id] = worker
  elseif now - worker.at < ORDER_MS and (op.seen < worker.seen or op.revision < worker.revision) then
    return true -- to be told again
  end
  worker.at, worker.seen, worker.revision = now, op.seen, op.revision
  if op.state == 'live' then
    when_live(worker, op)
  elseif worker.load == 0 then
    return forget(worker)
  else
    worker.crew = nil
    if op.state == 'revoked' then
      lose_attempts(worker, math.huge, 'worker_revoked', true)
    elseif not worker.suspect or worker.suspect.why ~= op.state then
      suspect(worker, op.state, now)
    end
  end
  place(worker)
end

function ops.roster() return call('HKEYS', WORKERS) end

-- What was sent to this worker so far may not have arrived.
function ops.doubt(op)
  local worker = worker_of(op.id)
  if worker then
    worker.doubt = now
    place(worker)
  end
end

-- The same for every worker, after a lost connection or on a server not seen before.
function ops.broker(op)
  local unknown = call('ZADD', BROKERS, now, op.id) == 1
  call('ZREMRANGEBYRANK', BROKERS, 0, -65)
  if unknown or op.reconnected then state.doubt = now end
end
