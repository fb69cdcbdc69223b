-- How jobs are listed, what is kept of an ended one, and for how long. Its keys expire in Redis;
-- `sweep` then takes it out of the indexes and off its tenant's bytes.
--
--   index, letters     every tenant's jobs and dead letters. With a colon and a name, one tenant's
--   expiries           a tenant's jobs that ended together: its name, its epoch, their bytes and
--                      their refs, with line feeds between those and spaces between the refs

local clock, jobs, payloads = require 'clock', require 'jobs', require 'payloads'
local run, shared, sorted = require 'run', require 'shared', require 'sorted'
local state, store, tenants = require 'state', require 'store', require 'tenants'
local keys, LIFETIME, SAMPLES = shared.keys, jobs.retention, shared.limits.samples
local retention = {}

local SWEPT_TOGETHER, SWEPT_IN_A_RUN = 64, 2048
local SWEEP_LAG_MS = 250 -- a key's lifetime starts a little after its run's time

local ended, samples = {}, {} -- by tenant, and by topic

local function list(index, job, seq)
  local tenant = tenants.open(job.tenant)
  tenant.seq = tenant.seq + 1
  sorted.put(index, job.id, seq)
  sorted.put(index .. ':' .. job.tenant, job.id, tenant.seq)
end

function retention.index(job) list(keys.index, job, job.seq) end

function retention.idempotency_key(job)
  return keys.idempotency .. job.tenant .. '\t' .. job.idempotency
end

function retention.begin(job)
  if job.output and job.state ~= 'SUCCEEDED' then
    store.set(job.output, false)
    job.output, job.output_size = nil, nil
  elseif job.output then
    tenants.charge(job, job.output_size)
    payloads.pass_on(job.output, job.output_size)
  end
  payloads.expire(job, LIFETIME)
  if job.idempotency then store.expire(retention.idempotency_key(job), LIFETIME) end
  if job.attempts > 0 and not samples[job.topic] then samples[job.topic] = {} end
  local own = ended[job.tenant] or {}
  ended[job.tenant], own[#own + 1] = own, job
end

-- Note the job among the latest of its topic, on which a new schema can be tried.
function retention.add_sample(job)
  local refs = samples[job.topic] or {}
  samples[job.topic], refs[#refs + 1] = refs, job.id
end

function retention.add_dead_letter(job)
  local letter = cjson.encode({
    job_id = jobs.public_id(job.id), topic = job.topic or '', status = job.state,
    reason = job.message or '', reason_code = job.code, last_state = job.last_state,
    attempts = job.attempts, created_at = run.time, tenant = job.tenant,
  })
  store.set(keys.letter .. job.id, letter, LIFETIME)
  state.seq = state.seq + 1
  list(keys.letters, job, state.seq)
end

function retention.remove_dead_letter(ref, name)
  store.set(keys.letter .. ref, false)
  sorted.put(keys.letters, ref, false)
  sorted.put(keys.letters .. ':' .. name, ref, false)
end

local function sweep_at(moment, name, bytes, refs)
  local entry = {name, store.digits(tenants.open(name).epoch), store.digits(bytes), refs}
  sorted.put(keys.expiries, table.concat(entry, '\n'), moment)
end

function retention.save()
  for name, own in pairs(ended) do
    for first = 1, #own, SWEPT_TOGETHER do
      local refs, bytes = {}, 0
      for i = first, math.min(first + SWEPT_TOGETHER - 1, #own) do
        refs[#refs + 1], bytes = own[i].id, bytes + (own[i].bytes or 0)
      end
      sweep_at(clock.steady + run.retention_ms, name, bytes, table.concat(refs, ' '))
    end
  end
  for topic, refs in pairs(samples) do
    local key = keys.samples .. topic
    if refs[1] then
      store.finally('LPUSH', key, unpack(refs, math.max(1, #refs - SAMPLES + 1)))
      store.finally('LTRIM', key, '0', store.digits(SAMPLES - 1))
    end
    store.finally('PEXPIRE', key, LIFETIME)
  end
end

-- The tenant no longer has a job with this ref. If `is_reused`, another tenant has.
function retention.unlist(ref, name, is_reused)
  sorted.put(keys.index .. ':' .. name, ref, false)
  sorted.put(keys.letters .. ':' .. name, ref, false)
  jobs.forget_twin(ref, name)
  if is_reused then return end
  sorted.put(keys.index, ref, false)
  sorted.put(keys.letters, ref, false)
end

local function sweep_one(ref, name)
  local lifetime = redis.call('PTTL', keys.job .. ref)
  local job = (lifetime ~= -2 or jobs.is_read(ref)) and jobs.get(ref)
  if not job or job.tenant ~= name then
    retention.unlist(ref, name, job)
  elseif lifetime >= 0 then
    sweep_at(clock.steady + lifetime + 1, name, 0, ref)
  end
end

-- True if more is due.
function retention.sweep()
  local room = SWEPT_IN_A_RUN
  while true do
    local entry, due = sorted.first(keys.expiries)
    if not entry or due > clock.steady - SWEEP_LAG_MS then return false end
    if room <= 0 then return true end
    sorted.put(keys.expiries, entry, false)
    room = room - 1
    local name, epoch, bytes, refs = entry:match('(.-)\n(.-)\n(.-)\n(.*)')
    local tenant = name and tenants.find(name)
    if tenant and tenant.epoch == tonumber(epoch) then -- else its removal has erased them
      tenants.open(name).bytes = tenant.bytes - tonumber(bytes)
      for ref in refs:gmatch('[^ ]+') do
        sweep_one(ref, name)
        room = room - 1
      end
    end
  end
end

return retention
