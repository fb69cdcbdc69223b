-- What publishers and operators ask for, and what follows from their removing a topic.

local clock, jobs, lifecycle = require 'clock', require 'jobs', require 'lifecycle'
local outbox, queues, shared = require 'outbox', require 'queues', require 'shared'
local sorted, state, store = require 'sorted', require 'state', require 'store'
local keys, SLICE = shared.keys, shared.limits.slice
local commands = {}

local EARLY_CANCEL_MS = '60000'

function commands.cancel(op)
  local job, message = jobs.get(op.id), op.message or 'the job was cancelled'
  if not job and op.early then
    jobs.put(op.id, {actor = op.actor, message = message}, EARLY_CANCEL_MS)
  end
  if not job or not job.state then return nil end
  if job.ended then return {state = job.state, changed = false} end
  job.ended_by = op.actor
  lifecycle.move(job, 'CANCELLED', {code = 'cancelled', message = message, unanswered = true})
  return {state = job.state, changed = true}
end

function commands.delete_letter(op)
  if not store.get(keys.letter .. op.id) then return nil end
  store.set(keys.letter .. op.id, false)
  sorted.put(keys.letters, op.id, false)
  outbox.add('letter_deleted', cmsgpack.pack({id = op.id, actor = op.actor}))
  return true
end

-- One slice of a topic's waiting jobs. Returns how many it denied.
function commands.deny_waiting(op)
  local denied, passed_over = 0, false
  local function deny(job, id, queue)
    if not lifecycle.holds(job, 'queue') then return queues.drop(queue, id) end
    passed_over = job.seq > op.up_to_seq
    if not passed_over then lifecycle.move(job, 'DENIED', op.refusal) end
  end
  local names = redis.call('ZRANGE', keys.topic_queues .. op.topic, '0', store.digits(SLICE))
  for _, name in ipairs(names) do
    local queue = queues.named(name)
    while denied < SLICE do
      local id = sorted.first(queue.key)
      if not id then break end
      jobs.read_ahead(queue.key, id)
      passed_over = false
      jobs.visit(id, deny, queue)
      if passed_over then break end
      denied = denied + 1
    end
  end
  return denied
end

local SET_ASIDE = 'the dispatcher cannot process this job; its log says why'
local SALVAGED = {
  'trace', 'actor', 'topic', 'request', 'fingerprint', 'input', 'original', 'idempotency', 'worker',
}

-- The script raised on this job. It fails, as a dead letter with whatever can still be read, and
-- its record is kept for inspection. Other indexes drop it when they next come to it.
function commands.set_aside(op)
  local text = redis.call('MGET', keys.job .. op.id)[1]
  local old = store.decode(text) or {}
  if old.ended and old.message == SET_ASIDE then return end
  if text then store.set(keys.damaged .. op.id, text, jobs.retention) end
  local had_ended = redis.call('PTTL', keys.job .. op.id) >= 0
  if had_ended then return jobs.put(op.id, false) end
  if old.state == 'PENDING' and old.id == op.id then pcall(queues.remove, old) end
  state.seq = state.seq + 1
  local job = {id = op.id, trace = op.id, seq = state.seq, created = clock.now, attempts = 0}
  for _, name in ipairs(SALVAGED) do
    if type(old[name]) == 'string' then job[name] = old[name] end
  end
  job.wrapped = old.wrapped == true or nil
  sorted.put(keys.index, job.id, job.seq)
  lifecycle.move(job, 'FAILED', {code = 'internal_error', message = SET_ASIDE})
end

return commands
