-- Matching waiting jobs with free slots. Of the jobs that a woken group can take, the most urgent
-- goes first, to the least loaded worker of all the groups that serve its queue.

local attempts, clock, heap = require 'attempts', require 'clock', require 'heap'
local jobs, lifecycle, queues = require 'jobs', require 'lifecycle', require 'queues'
local run, shared, slots = require 'run', require 'shared', require 'slots'
local sorted, state = require 'sorted', require 'state'
local keys, first = shared.keys, sorted.first

local SEND_LIMIT, SEND_BYTES = 512, 8 * 1024 * 1024 -- in one run
local PLACED = {placed = true}

local sent, bytes = 0, 0
local expired_left, postponed = shared.limits.slice, {}

local function best_group(queue)
  local best, best_worker, best_rank
  for _, group in ipairs(queue.groups) do
    local worker, rank = first(group.free)
    if worker and (not best or rank < best_rank) then
      best, best_worker, best_rank = group, worker, rank
    end
  end
  return best, best_worker
end

local function send(job, terms, worker_id)
  sent, bytes = sent + 1, bytes + #job.request
  job.worker, job.nonce, job.attempts = worker_id, run.id .. '-' .. sent, job.attempts + 1
  job.sent, job.timeout = clock.now, terms.timeout
  job.retries, job.checked = terms.retries, terms.checked or nil
  job.due, job.due_steady = clock.due_in(terms.timeout)
  lifecycle.move(job, 'DISPATCHED', terms.placed and PLACED)
end

local function take(job, id, queue, terms, worker_id)
  if not lifecycle.holds(job, 'queue') then -- it is gone, or was set aside
    queues.drop(queue, id)
  elseif job.deadline and job.deadline <= clock.now then
    expired_left = expired_left - 1
    attempts.miss_deadline(job, {})
    postponed[queue] = expired_left <= 0 or nil
  else
    send(job, terms, worker_id)
  end
end

-- A queue that has used up the run's slice of expired jobs makes way for the others.
local function serve(queue, ready)
  if not queue.groups then queues.index(queue) end
  local id = first(queue.key)
  local group, worker_id = best_group(queue)
  if not (id and group) then return sorted.put(ready, queue.name, false) end
  local worker = slots.worker(worker_id)
  if not worker or worker.listed ~= group.id then -- its record was lost
    return sorted.put(group.free, worker_id, false)
  end
  if not jobs.is_read(id) then jobs.prefetch(sorted.upcoming(queue.key)) end
  jobs.visit(id, take, queue, group.terms, worker_id)
  queues.index(queue)
  if postponed[queue] then
    for _, each in ipairs(queue.groups) do sorted.put(each.ready, queue.name, false) end
  end
end

-- True if there is more to send.
return function()
  queues.index_changed()
  if not run.sending then return false end
  local order = heap.new()
  for id in pairs(state.woken) do
    heap.push(order, 0, {id = id, ready = keys.ready .. id, free = keys.free .. id})
  end
  while order.size > 0 and sent < SEND_LIMIT and bytes < SEND_BYTES do
    local group, name, rank = order.items[1], nil, nil
    if first(group.free) then name, rank = first(group.ready) end
    if name and (order.size == 1 or rank == order.ranks[1]) then
      serve(queues.named(name), group.ready)
    else -- a group's rank only grows, so the heap learns of it when the group comes first
      heap.pop(order)
      if name then heap.push(order, rank, group) end
    end
  end
  state.woken = {}
  for i = 1, order.size do state.woken[order.items[i].id] = true end
  for queue in pairs(postponed) do queues.index(queue) end
  return next(state.woken) ~= nil
end
