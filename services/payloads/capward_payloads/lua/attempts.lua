-- Which job a name means, and whether the party may reach it. The records are the dispatcher's.

local attempts = {} -- luacheck: ignore 241 (apply.lua reads it)

local function decode(text)
  local ok, record = pcall(cmsgpack.unpack, text or '')
  return ok and type(record) == 'table' and record
end

-- The jobs with this id: at most one for each tenant.
local function jobs_with(id)
  if id:find('\t', 1, true) then return {} end -- no id has a tab, but a twin's key does
  local found, refs = {}, call('HVALS', keys.twins .. id)
  refs[#refs + 1] = id
  for _, ref in ipairs(refs) do
    local job = decode(call('GET', keys.job .. ref))
    if job and job.state then found[#found + 1] = job end
  end
  return found
end

-- What the name stands for ('input', 'output' or 'result'), and the job's id.
local function parse(name)
  local kind, id = name:match('^(%l+):(.+):[^:]*$')
  if kind == 'input' or kind == 'output' then return kind, id end
  id = name:match('^res[:/](.+)$') -- CAP's examples have both forms
  return id and 'result', id
end

local function is_open(job) return job.state == 'DISPATCHED' or job.state == 'RUNNING' end
local function shares_login(worker) return call('EXISTS', keys.own_login .. worker) == 0 end

local function holds(party, job)
  if not is_open(job) or (party.who ~= '' and party.who ~= job.worker) then return false end
  return party.kind == 'worker' or (party.kind == 'shared' and shares_login(job.worker))
end

function attempts.output_key(id, job) return keys.output .. id .. ':' .. job.nonce end

-- The open attempt whose input this is, and its job's id.
function attempts.reading(party, name)
  local kind, id = parse(name)
  for _, job in ipairs(kind == 'input' and jobs_with(id) or {}) do
    if job.input == name and holds(party, job) then return job, id end
  end
end

-- Whether a worker on the shared login could still be running this job.
local function may_be_running(job)
  if not job.worker then return false end
  return (job.attempts or 0) > 1 or (job.state ~= 'SUCCEEDED' and shares_login(job.worker))
end

-- The key for the result that the party calls `name`; or nil and why not. The shared login does not
-- say which worker writes, so `served` names the one whose input the connection has read.
function attempts.writing(party, name, served)
  local kind, id = parse(name)
  if kind ~= 'result' and kind ~= 'output' then return nil, 'not_a_result' end
  local key, contested
  for _, job in ipairs(jobs_with(id)) do
    if not key and holds(party, job) and (served == '' or served == job.worker)
        and (kind == 'result' or name == attempts.output_key(id, job)) then
      key = attempts.output_key(id, job)
    elseif party.who == '' and may_be_running(job) then
      contested = true
    end
  end
  if not key then return nil, 'closed' end
  if contested and kind == 'result' and served == '' then return nil, 'contested' end
  return key
end

-- The key of the bytes that a publisher calls `name`; or nil, and perhaps why not. No upload hides
-- the key that a job's record names, since nobody may change what was validated.
function attempts.published(party, name)
  local kind, id = parse(name)
  local upload = not party.inputs_only and call('GET', uploads.key(party.who, name))
  if not kind or (kind == 'result' and upload) then return upload end
  local own = {}
  for _, job in ipairs(jobs_with(id)) do
    if party.who == '' or party.who == job.tenant then own[#own + 1] = job end
  end
  if kind == 'result' and #own > 1 then return nil, 'ambiguous' end
  for _, job in ipairs(own) do
    if job.input == name then return name end
    if job.state == 'SUCCEEDED' and (kind == 'result' or job.output == name) then
      return job.output
    end
  end
  return upload
end
