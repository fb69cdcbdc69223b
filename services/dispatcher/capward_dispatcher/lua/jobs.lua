-- Job records: a `Job` of jobs.py in `job:<id>`. Each is read and decoded once in a run.

local clock, keys, run = require 'clock', require('shared').keys, require 'run'
local store = require 'store'

local KEYS_AT_ONCE = 2000

-- `at_fault` is the job to set aside if the run raises now. `retention` is in digits.
local jobs = {at_fault = nil, retention = store.digits(run.retention_ms)}

local known = {} -- by id: text until it is needed, and false if there is no such job

function jobs.is_read(id) return known[id] ~= nil end

function jobs.prefetch(ids)
  for first = 1, #ids, KEYS_AT_ONCE do
    local names, wanted = {}, {}
    for i = first, math.min(first + KEYS_AT_ONCE - 1, #ids) do
      if known[ids[i]] == nil then
        names[#names + 1], wanted[#wanted + 1] = keys.job .. ids[i], ids[i]
      end
    end
    if #names > 0 then
      for i, text in ipairs(redis.call('MGET', unpack(names))) do known[wanted[i]] = text end
    end
  end
end

-- The job, or false. A cancel that came before its job is a record without a state.
function jobs.get(id)
  local job = known[id]
  if job == nil then job = redis.call('MGET', keys.job .. id)[1] end
  if type(job) == 'string' then
    job = store.decode(job)
    if not job then
      jobs.at_fault = id
      error('the record is damaged') -- store.py knows these words
    end
  end
  known[id] = job
  return job
end

-- Work that no operation asked for by this id: if it raises, the job is at fault.
function jobs.visit(id, action, ...)
  jobs.at_fault = id
  action(jobs.get(id), id, ...)
  jobs.at_fault = nil
end

function jobs.put(id, record, lifetime)
  local text = cmsgpack.pack(record)
  known[id] = record
  store.set(keys.job .. id, text, lifetime)
  return text
end

function jobs.delete(id)
  known[id] = false
  store.set(keys.job .. id, false)
end

-- Returns the packed record. Only lifecycle.lua calls this.
function jobs.save(job)
  job.updated = clock.now
  return jobs.put(job.id, job, job.ended and jobs.retention or nil)
end

return jobs
