-- Job records: a `Job` of jobs.py in `job:<id>`. Each is read and decoded once in a run.

local clock, keys, run = require 'clock', require('shared').keys, require 'run'
local sorted, store = require 'sorted', require 'store'

-- `at_fault` is the job to set aside if the run raises now. `retention` is in digits.
local jobs = {at_fault = false, retention = store.digits(run.retention_ms)}

local known = {} -- by id: text until it is needed, and false if there is no such job
local unsaved = {} -- by id: the packed record

function jobs.is_read(id) return known[id] ~= nil end

function jobs.prefetch(ids)
  for first = 1, #ids, store.CHUNK do
    local names, wanted = {}, {}
    for i = first, math.min(first + store.CHUNK - 1, #ids) do
      if known[ids[i]] == nil then
        names[#names + 1], wanted[#wanted + 1] = keys.job .. ids[i], ids[i]
      end
    end
    if #names > 0 then
      for i, text in ipairs(redis.call('MGET', unpack(names))) do known[wanted[i]] = text end
    end
  end
end

-- `id` is first in this sorted set. If it has to be read, those behind it are read with it.
function jobs.read_ahead(key, id)
  if known[id] == nil then jobs.prefetch(sorted.upcoming(key)) end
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
  jobs.at_fault = false
end

-- A record that is no job, or false. It is written as any other string, and `save` replaces it.
function jobs.put(id, record, lifetime)
  known[id] = record
  store.set(keys.job .. id, record and cmsgpack.pack(record), lifetime)
end

-- Returns the packed record. Only lifecycle.lua calls this.
function jobs.save(job)
  job.updated = clock.now
  local id, text = job.id, cmsgpack.pack(job)
  known[id], unsaved[id] = job, text
  return text
end

function jobs.commit()
  local lasting, n = {}, 0
  for id, text in pairs(unsaved) do
    if known[id].ended then
      redis.call('SET', keys.job .. id, text, 'PX', jobs.retention)
    else
      lasting[n + 1], lasting[n + 2], n = keys.job .. id, text, n + 2
    end
  end
  store.in_chunks('MSET', nil, lasting)
end

return jobs
