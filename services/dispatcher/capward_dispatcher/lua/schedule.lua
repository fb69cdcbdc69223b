-- Matching waiting jobs with free slots: the most urgent job of any lane goes first, to the
-- least loaded worker of the crews that `run.plans` names for its lane.

local SEND_LIMIT, SEND_BYTES = 512, 8 * 1024 * 1024 -- in one run
local CREW_PAGE = 32

local function push(heap, rank, item)
  local at = #heap + 1
  while at > 1 and heap[math.floor(at / 2)][1] > rank do
    heap[at] = heap[math.floor(at / 2)]
    at = math.floor(at / 2)
  end
  heap[at] = {rank, item}
end

local function pop(heap)
  local top, last = heap[1], table.remove(heap)
  local size, at = #heap, 1
  if size == 0 then return top[2] end
  while at * 2 <= size do
    local child = at * 2
    if child < size and heap[child + 1][1] < heap[child][1] then child = child + 1 end
    if heap[child][1] >= last[1] then break end
    heap[at], at = heap[child], child
  end
  heap[at] = last
  return top[2]
end

-- For each crew a heap of its best workers. Those not read yet rank no better than `bound`.
local crews = {}

local function best_of(crew)
  local heap = crews[crew]
  if not heap or (heap.bound and (not heap[1] or heap[1][1] > heap.bound)) then
    flush(FREE .. crew)
    local flat = call('ZRANGE', FREE .. crew, 0, CREW_PAGE - 1, 'WITHSCORES')
    heap = {bound = #flat == 2 * CREW_PAGE and tonumber(flat[#flat])}
    for i = 1, #flat, 2 do heap[#heap + 1] = {tonumber(flat[i + 1]), flat[i]} end
    crews[crew] = heap
  end
  return heap[1] and heap
end

local function best_for(plan)
  local best
  for _, crew in ipairs(plan.crews) do
    local heap = best_of(crew)
    if heap and (not best or heap[1][1] < best[1][1]) then best = heap end
  end
  return best
end

-- Jobs that begin a lane and leave it in the same run are never written to it.
local function open_queue(lane)
  local queue = {key = LANE .. lane, taken = 0}
  local turns = unstored_lanes[lane] and sorted_writes[queue.key]
  if not turns then
    flush(queue.key)
    return queue
  end
  local order, id_at = {}, {}
  for id, turn in pairs(turns) do
    if turn then order[#order + 1], id_at[turn] = turn, id end
  end
  table.sort(order)
  for i, turn in ipairs(order) do queue[i] = id_at[turn] end
  queue.whole, queue.unstored = true, turns
  return queue
end

local function close_queue(queue)
  if queue.unstored then
    for i = 1, queue.taken do queue.unstored[queue[i]] = nil end
  elseif queue.taken > 0 then
    call('ZREMRANGEBYRANK', queue.key, 0, queue.taken - 1)
  end
end

-- A lane is read in growing pages, and what was taken is removed at the end.
local function first_in(queue)
  if queue.taken == #queue and not queue.whole then
    local page = math.min(math.max(4, #queue), 64)
    local ids = call('ZRANGE', queue.key, #queue, #queue + page - 1)
    prefetch(ids)
    for _, id in ipairs(ids) do queue[#queue + 1] = id end
    queue.whole = #ids < page
  end
  local id = queue[queue.taken + 1]
  if id and not job_of(id) then -- removed from outside; the lane must not stop at it
    queue.taken, state.waiting = queue.taken + 1, state.waiting - 1
    return first_in(queue)
  end
  return id and job_of(id)
end

local function send(job, plan, heap, number)
  local worker = worker_of(pop(heap))
  job.state, job.worker, job.sent = 'DISPATCHED', worker.id, now
  job.nonce, job.attempts = string.format('%s-%d', run.id, number), job.attempts + 1
  job.timeout, job.retries, job.checked = plan.timeout, plan.retries, plan.checked or nil
  job.due = working_time() + plan.timeout
  take_slot(worker, job)
  if worker.listed then push(heap, rank_of(worker), worker.id) end
  save(job, not plan.placed and 'send')
  if plan.placed then placed[#placed + 1] = unsaved_jobs[job.id] end
end

local function schedule()
  local order, queues, sent, bytes = {}, {}, 0, 0
  local function queue_of(lane)
    queues[lane] = queues[lane] or open_queue(lane)
    return queues[lane]
  end
  local function note_first(lane)
    local job = first_in(queue_of(lane))
    lanes[lane], lanes_changed = job and turn_of(job) or nil, true
    return lanes[lane]
  end

  for lane in pairs(shrunk) do note_first(lane) end
  for lane, turn in pairs(lanes) do
    local plan = run.plans[lane]
    if plan and (plan.refusal or best_for(plan)) then push(order, turn, lane) end
  end
  while order[1] and sent < SEND_LIMIT and bytes < SEND_BYTES do
    local lane = pop(order)
    local plan = run.plans[lane]
    local heap = best_for(plan)
    if heap or plan.refusal then
      local queue = queue_of(lane)
      local job = first_in(queue)
      if job then
        queue.taken, state.waiting = queue.taken + 1, state.waiting - 1
        sent, bytes = sent + 1, bytes + #job.request
        if plan.refusal then
          finish(job, 'DENIED', plan.refusal.code, plan.refusal.message)
        elseif job.deadline and job.deadline <= now then
          finish(job, 'TIMEOUT', 'deadline_exceeded', 'the deadline passed')
        else
          send(job, plan, heap, sent)
        end
      end
      if note_first(lane) then push(order, lanes[lane], lane) end
    end
  end
  more = more or order[1] ~= nil
  for _, queue in pairs(queues) do close_queue(queue) end
end
