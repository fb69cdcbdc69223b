-- Applies requests in order, and returns a list of answers for each. store.py writes ARGV: for each
-- request six values and then, for each of its operations, the verb, the name and the verb's own.
--
-- An answer is 0 or 1; false for no such value; {reason, ...} for a refusal; or for a value
-- {size, lifetime, bytes, key, worker}, where `key` says where to fetch bytes that are left out.

local verbs = {}
local WIDTHS = {read = 2, write = 7, delete = 0, expire = 2}

local inline_room = limits.call_bytes
local unfetched = {} -- by key: the answers that leave its bytes out, each with its range

-- A read that came before this deletion must still get its bytes.
local function discard(value)
  for _, read in ipairs(unfetched[value] or {}) do
    read.answer[3], read.answer[4] = call('GETRANGE', value, read.first, read.last), ''
  end
  unfetched[value] = nil
  call('DEL', value)
end

function verbs.read(party, name, offset, length)
  local key, worker = name, ''
  if party.kind == 'publisher' then
    local why
    key, why = attempts.published(party, name)
    if not key then return why and {why} or false end
  else
    local job, id = attempts.reading(party, name)
    if name:find('^input:[^:]*$') then return false end -- no job's input has such a name
    if not job then return {'not_held'} end
    worker = job.worker
    -- The dispatcher learns from this key that the input was served.
    if length ~= '0' and call('EXISTS', key) == 1 then
      call('SET', attempts.output_key(id, job), '', 'NX')
    end
  end
  local lifetime = call('PTTL', key)
  if lifetime == -2 then return false end
  local size = call('STRLEN', key)
  local wanted = math.min(tonumber(length), size - offset)
  local answer = {size, lifetime, '', '', worker}
  if wanted <= 0 then return answer end
  local last = digits(offset + wanted - 1)
  party.room = party.room - wanted
  if wanted <= math.min(limits.inline_bytes, inline_room) then
    answer[3], inline_room = call('GETRANGE', key, offset, last), inline_room - wanted
  else
    answer[4], unfetched[key] = key, unfetched[key] or {}
    table.insert(unfetched[key], {answer = answer, first = offset, last = last})
  end
  return answer
end

local function over_quota(party, name, size)
  if party.quota < 0 then return false end
  local more = uploads.cost(name, size) - uploads.counted(party.who, name)
  local usage = decode(call('HGET', keys.tenants, party.who))
  local stored = (usage and usage.bytes or 0) + (call('HGET', keys.bytes, party.who) or 0)
  return more > 0 and stored + more > party.quota and {'quota', stored, party.quota}
end

-- Adds a piece to the value in `part`. True if that is whole now, or else the answer.
local function add_piece(part, data, offset, size)
  local lifetime, reached = digits(limits.staged_ms), part .. ':reached'
  if offset == 0 then
    call('DEL', part)
    call('SETRANGE', part, digits(size - 1), '\0') -- exactly this much memory, unlike APPEND
    call('PEXPIRE', part, lifetime)
  elseif call('STRLEN', part) ~= size or tonumber(call('GET', reached) or 0) < offset then
    return {'out_of_order'}
  end
  call('SETRANGE', part, digits(offset), data)
  if offset + #data < size then
    call('SET', reached, digits(offset + #data), 'PX', lifetime)
    return 1
  end
  call('DEL', reached)
  return true
end

local function holds_condition(condition, present)
  return condition == '' or (condition == 'present') == present
end

local function write_result(party, name, value, data, offset, size, condition, served)
  local key, why = attempts.writing(party, name, served)
  if not key then return {why} end
  if condition ~= '' and not holds_condition(condition, call('STRLEN', key) > 0) then return 0 end
  if #data == size then
    call('SET', key, data)
    return 1
  elseif data ~= '' then
    value = keys.value .. redis.sha1hex(key)
    local answer = add_piece(value, data, offset, size)
    if answer ~= true then return answer end
  end
  call('RENAME', value, key)
  call('PERSIST', key)
  return 1
end

-- Until its last piece, an upload is counted under a name that no pointer can hold.
local function write_piece(party, name, value, data, offset, size)
  local part, hidden = keys.value .. redis.sha1hex(uploads.key(party.who, name)), '\255' .. name
  if offset == 0 then uploads.remove(party.who, hidden) end
  local answer = offset == 0 and over_quota(party, hidden, size)
      or add_piece(part, data, offset, size)
  if answer == true then
    call('RENAME', part, value)
    uploads.remove(party.who, hidden)
  elseif answer == 1 and offset == 0 then
    uploads.bind(party.who, hidden, part, size, limits.staged_ms)
  end
  return answer
end

local function write_upload(party, name, value, data, offset, size, condition, lifetime)
  local key = uploads.key(party.who, name)
  local old, is_piece = call('GET', key), data ~= '' and #data < size
  if old ~= value then -- or else this call is a repeat
    if not holds_condition(condition, old and call('EXISTS', old) == 1) then return 0 end
    local answer = is_piece and write_piece(party, name, value, data, offset, size)
        or over_quota(party, name, size)
    if answer and answer ~= true then return answer end
  end
  local replaces = old and uploads.is_unclaimed(old)
  if lifetime == 'keep' then lifetime = replaces and call('PTTL', key) or party.lifetime end
  if replaces and old ~= value then discard(old) end
  if #data == size then call('SET', value, data) end
  uploads.bind(party.who, name, value, size, tonumber(lifetime) or party.lifetime)
  return 1
end

-- `value` is a new key. Bytes that are too many for `data` have been stored there.
function verbs.write(party, name, value, data, offset, size, condition, lifetime, served)
  offset, size = tonumber(offset), tonumber(size)
  local answer
  if party.kind == 'publisher' then
    answer = write_upload(party, name, value, data, offset, size, condition, lifetime)
  else
    answer = write_result(party, name, value, data, offset, size, condition, served)
  end
  if answer ~= 1 and data == '' then call('DEL', value) end
  return answer
end

function verbs.delete(party, name)
  local value = call('GET', uploads.key(party.who, name))
  if not value then return 0 end
  local present = call('EXISTS', value)
  if uploads.is_unclaimed(value) then discard(value) end
  uploads.remove(party.who, name)
  return present
end

function verbs.expire(party, name, lifetime, conditions)
  local key = uploads.key(party.who, name)
  local value, left = call('GET', key), call('PTTL', key)
  if not value then return 0 end
  local old, new = left < 0 and math.huge or left, tonumber(lifetime) or math.huge
  local holds = {NX = left < 0, XX = left >= 0, GT = new > old, LT = new < old}
  for condition in conditions:gmatch('%u%u') do
    if not holds[condition] then return 0 end
  end
  if new <= 0 then return verbs.delete(party, name) end
  if uploads.is_unclaimed(value) then
    uploads.set_lifetime(party.who, name, value, tonumber(lifetime) or -1)
  end
  return 1
end

local results, at = {}, 2
while at <= #ARGV do
  local party = {
    kind = ARGV[at], who = ARGV[at + 1], inputs_only = ARGV[at + 2] == '1',
    quota = tonumber(ARGV[at + 3]), room = tonumber(ARGV[at + 4]), lifetime = tonumber(ARGV[1]),
  }
  local answers, count, stopped = {}, tonumber(ARGV[at + 5]), false
  at = at + 6
  for _ = 1, count do
    local verb = ARGV[at]
    stopped = stopped or (verb == 'read' and party.room <= 0)
    if not stopped then
      answers[#answers + 1] = verbs[verb](party, unpack(ARGV, at + 1, at + 1 + WIDTHS[verb]))
    elseif verb == 'write' then
      call('DEL', ARGV[at + 2])
    end
    at = at + 2 + WIDTHS[verb]
  end
  results[#results + 1] = answers
end
return results
