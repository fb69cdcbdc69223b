-- What is kept of an ended job, and for how long. Its keys expire in Redis; `sweep` then takes it
-- out of the indexes. Jobs that end together share an entry in `expiries`: ids with spaces between.

local clock, jobs, run = require 'clock', require 'jobs', require 'run'
local shared, sorted = require 'shared', require 'sorted'
local state, store = require 'state', require 'store'
local keys, LIFETIME, SAMPLES = shared.keys, jobs.retention, shared.limits.samples
local retention = {}

local SWEPT_TOGETHER, SWEPT_IN_A_RUN = 64, 2048
local SWEEP_LAG_MS = 250 -- a key's lifetime starts a little after its run's time

local ended, samples = {}, {}

function retention.begin(job)
  if job.original then store.expire(job.original, LIFETIME) end
  if job.input then store.expire(job.input, LIFETIME) end
  if job.output then store.expire(job.output, LIFETIME) end
  if job.worker then store.expire(keys.result .. job.id, LIFETIME) end
  if job.idempotency then store.expire(keys.idempotency .. job.idempotency, LIFETIME) end
  if job.attempts > 0 and not samples[job.topic] then samples[job.topic] = {} end
  ended[#ended + 1] = job.id
end

-- Note the job among the latest of its topic, on which a new schema can be tried.
function retention.add_sample(job)
  local ids = samples[job.topic] or {}
  samples[job.topic], ids[#ids + 1] = ids, job.id
end

function retention.add_dead_letter(job)
  local letter = cjson.encode({
    job_id = job.id, topic = job.topic or '', status = job.state, reason = job.message or '',
    reason_code = job.code, last_state = job.last_state, attempts = job.attempts,
    created_at = run.time,
  })
  store.set(keys.letter .. job.id, letter, LIFETIME)
  state.seq = state.seq + 1
  sorted.put(keys.letters, job.id, state.seq)
end

function retention.save()
  for first = 1, #ended, SWEPT_TOGETHER do
    local ids = table.concat(ended, ' ', first, math.min(first + SWEPT_TOGETHER - 1, #ended))
    sorted.put(keys.expiries, ids, clock.steady + run.retention_ms)
  end
  for topic, ids in pairs(samples) do
    local key = keys.samples .. topic
    if ids[1] then
      store.finally('LPUSH', key, unpack(ids, math.max(1, #ids - SAMPLES + 1)))
      store.finally('LTRIM', key, '0', store.digits(SAMPLES - 1))
    end
    store.finally('PEXPIRE', key, LIFETIME)
  end
end

local function sweep_one(id)
  local lifetime = redis.call('PTTL', keys.job .. id)
  if lifetime >= 0 then
    sorted.put(keys.expiries, id, clock.steady + lifetime + 1)
  elseif lifetime == -2 and not (jobs.is_read(id) and jobs.get(id)) then -- else it is in use again
    sorted.put(keys.index, id, false)
    sorted.put(keys.letters, id, false)
    store.expire(keys.result .. id, '0') -- in case a worker wrote it after the outcome
  end
end

-- True if more is due.
function retention.sweep()
  local room = SWEPT_IN_A_RUN
  while true do
    local ids, due = sorted.first(keys.expiries)
    if not ids or due > clock.steady - SWEEP_LAG_MS then return false end
    if room <= 0 then return true end
    sorted.put(keys.expiries, ids, false)
    for id in ids:gmatch('[^ ]+') do
      sweep_one(id)
      room = room - 1
    end
  end
end

return retention
