-- Workers' records and slots.
--
--   held:<worker>   an entry for each attempt that takes a slot, by nonce: '=' and the job's id
--                   while it is open, or else the time when it was closed without an answer
--   free:<group>    the group's workers that have a free slot, the best first
--   timeouts        for each worker, a working time before which none of its attempts is due

local clock, keys, sorted = require 'clock', require('shared').keys, require 'sorted'
local state, store = require 'state', require 'store'

local LOAD_STEPS, TURNS = 1000, 2 ^ 42

-- Lua hashes every string that it joins, so each of these keys is joined once in a run.
local function keys_under(prefix)
  return setmetatable({}, {__index = function(known, name)
    known[name] = prefix .. name
    return known[name]
  end})
end

local held_key, free_key = keys_under(keys.held), keys_under(keys.free)
local workers = store.records(keys.workers, {'load', 'closed', 'slots', 'turn', 'at'})
local slots = {worker = workers.get}

-- Every change to a worker ends here. The least loaded ranks first, then the longest unused.
function slots.save(worker)
  local free = worker.load < worker.slots and not worker.unreachable_at and worker.group or nil
  if worker.listed ~= free then
    if worker.listed then sorted.put(free_key[worker.listed], worker.id, false) end
    if free then state.woken[free] = true end
    worker.listed = free
  end
  if free then
    local share = LOAD_STEPS * worker.load / worker.slots
    sorted.put(free_key[free], worker.id, (share - share % 1) * TURNS + worker.turn)
  end
  workers.put(worker.id, worker)
end

function slots.forget(worker)
  local key = held_key[worker.id]
  for nonce in pairs(store.fields(key)) do store.set_field(key, nonce, false) end
  sorted.put(keys.timeouts, worker.id, false)
  workers.put(worker.id, false)
end

function slots.watch(worker, due)
  if not worker.due or due < worker.due then
    worker.due = due
    sorted.put(keys.timeouts, worker.id, due)
  end
end

function slots.take(job)
  local worker = workers.get(job.worker)
  slots.watch(worker, job.due)
  state.turn = state.turn + 1
  worker.load, worker.turn = worker.load + 1, state.turn
  store.set_field(held_key[worker.id], job.nonce, '=' .. job.id)
  slots.save(worker)
end

function slots.free(worker, nonce)
  worker.load = worker.load - 1
  store.set_field(held_key[worker.id], nonce, false)
  slots.save(worker)
end

-- The worker has not answered and may still be running the job, so the slot stays taken.
function slots.close(worker, nonce)
  worker.closed = worker.closed + 1
  store.set_field(held_key[worker.id], nonce, store.digits(clock.now))
  slots.save(worker)
end

-- The id of the attempt's job if it is open; else nil, and whether it is closed.
function slots.holder(worker, nonce)
  local entry = store.field(held_key[worker.id], nonce)
  if entry and entry:sub(1, 1) == '=' then return entry:sub(2) end
  return nil, entry ~= false
end

function slots.free_closed(worker, nonce)
  worker.closed = worker.closed - 1
  slots.free(worker, nonce)
end

-- By nonce: the ids of the jobs that are open on the worker, and when each other one was closed.
function slots.held_by(worker)
  local open, closed = {}, {}
  for nonce, entry in pairs(store.fields(held_key[worker.id])) do
    if entry:sub(1, 1) == '=' then
      open[nonce] = entry:sub(2)
    else
      closed[nonce] = tonumber(entry)
    end
  end
  return open, closed
end

return slots
