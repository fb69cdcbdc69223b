-- Waiting jobs. Those that the same workers can run share a queue, whose name is their topic and
-- what they require, with line feeds between.
--
--   queue:<name>           its jobs, by rank: the most urgent first, and then the oldest
--   topic_queues:<topic>   the topic's queues, by the rank of their first job
--   waiting                how many jobs wait, by topic

local groups, run, shared = require 'groups', require 'run', require 'shared'
local sorted, state, store = require 'sorted', require 'state', require 'store'
local keys, first, put = shared.keys, sorted.first, sorted.put
local queues = {}

local URGENCY = {[0] = 1, 1, 2, 0} -- by CAP priority: none, interactive, batch, critical
local JOBS = 2 ^ 48

local by_name, topics, changed = {}, {}, {}

local function topic_named(name)
  local topic = topics[name]
  if not topic then
    local waiting = tonumber(store.field(keys.waiting, name) or 0)
    topic = {waiting = waiting, stored = waiting, index = keys.topic_queues .. name}
    topics[name] = topic
  end
  return topic
end

function queues.named(name)
  local queue = by_name[name]
  if not queue then
    local topic = name:match('[^\n]*')
    queue = {name = name, key = keys.queue .. name, topic = topic, counts = topic_named(topic)}
    by_name[name] = queue
  end
  return queue
end

local function queue_of(job)
  if not job.requires then return by_name[job.topic] or queues.named(job.topic) end
  return queues.named(job.topic .. '\n' .. table.concat(job.requires, '\n'))
end

local function count(queue, by)
  queue.counts.waiting, state.waiting = queue.counts.waiting + by, state.waiting + by
  changed[queue] = true
end

function queues.add(job)
  local queue = queue_of(job)
  put(queue.key, job.id, URGENCY[job.priority or 0] * JOBS + job.seq)
  count(queue, 1)
end

function queues.drop(queue, id)
  put(queue.key, id, false)
  count(queue, -1)
end

function queues.remove(job) queues.drop(queue_of(job), job.id) end

-- Why the job cannot wait, or nil. However full the others are, each topic has some room.
function queues.lack_of_room(job)
  local queue = queue_of(job)
  local topic = queue.counts
  if state.waiting >= run.max_waiting and topic.waiting >= run.topic_reserve then
    return 'too many jobs are waiting for workers'
  end
  if not job.requires or first(queue.key) then return nil end
  topic.queues = (topic.queues or redis.call('ZCARD', topic.index)) + 1
  if topic.queues > shared.limits.topic_queues then
    return 'the jobs that wait on this topic have too many different sets of `requires`'
  end
end

-- Call it only once the run's operations are done, since they can change the groups.
function queues.groups_of(queue)
  queue.groups = queue.groups or groups.serving(queue)
  return queue.groups
end

-- Bring the indexes up to date with the queue's first job, and wake the groups that may take it.
function queues.index(queue)
  local _, rank = first(queue.key)
  put(queue.counts.index, queue.name, rank or false)
  for _, group in ipairs(queues.groups_of(queue)) do
    put(group.ready, queue.name, rank or false)
    if rank then state.woken[group.id] = true end
  end
  changed[queue] = nil
end

function queues.index_changed()
  for queue in pairs(changed) do queues.index(queue) end
end

function queues.save()
  for name, topic in pairs(topics) do
    if topic.waiting ~= topic.stored then
      store.set_field(keys.waiting, name, topic.waiting > 0 and store.digits(topic.waiting))
    end
  end
end

return queues
