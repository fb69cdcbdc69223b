-- Slots. `dispatch:held:<worker>` has one entry for each attempt that takes a slot: '=' and the
-- job's id while the attempt is open, or else the time when it was closed without an answer.
-- `dispatch:free:<crew>` ranks the crew's workers that have a slot free. `dispatch:timeouts` has,
-- for each worker, a time before which none of its attempts is due.

local LOAD_STEPS, TURNS = 1000, 2 ^ 42

-- The least loaded first, and among equals the one that has waited longest.
local function rank_of(worker)
  return math.floor(LOAD_STEPS * worker.load / worker.slots) * TURNS + worker.turn
end

-- Every change to a worker ends here.
local function place(worker)
  local free = worker.load < worker.slots and not worker.deaf and worker.crew or nil
  if worker.listed and worker.listed ~= free then zset(FREE .. worker.listed, worker.id, false) end
  if free then zset(FREE .. free, worker.id, rank_of(worker)) end
  worker.listed = free
  unsaved_workers[worker.id] = true
end

local function watch(worker, due)
  if not worker.due or due < worker.due then
    worker.due = due
    zset(TIMEOUTS, worker.id, due)
  end
end

local function take_slot(worker, job)
  watch(worker, job.due)
  state.turn = state.turn + 1
  worker.load, worker.turn = worker.load + 1, state.turn
  hset(HELD .. worker.id, job.nonce, '=' .. job.id)
  place(worker)
end

local function free_slot(worker, nonce)
  worker.load = worker.load - 1
  hset(HELD .. worker.id, nonce, false)
  place(worker)
end

-- A worker that has not answered may still be running the job, and so keeps the slot.
local function close_attempt(job, answered)
  local worker = worker_of(job.worker)
  if worker and answered then
    free_slot(worker, job.nonce)
  elseif worker then
    worker.closed = worker.closed + 1
    hset(HELD .. worker.id, job.nonce, now)
    place(worker)
    tell('stop', pack(job))
  end
end

-- An answer to a closed attempt. True if that gave its slot back.
local function free_closed(worker_id, nonce)
  local worker = worker_of(worker_id)
  if not worker or worker.closed == 0 then return false end
  flush(HELD .. worker_id)
  if not tonumber(call('HGET', HELD .. worker_id, nonce) or '') then return false end
  worker.closed = worker.closed - 1
  free_slot(worker, nonce)
  return true
end

-- The ids of the jobs that are open on it, and when each other attempt was closed.
local function held_by(worker)
  flush(HELD .. worker.id)
  local flat, open, closed = call('HGETALL', HELD .. worker.id), {}, {}
  for i = 1, #flat, 2 do
    local closed_at = tonumber(flat[i + 1])
    if closed_at then closed[flat[i]] = closed_at else open[#open + 1] = flat[i + 1]:sub(2) end
  end
  return open, closed
end
