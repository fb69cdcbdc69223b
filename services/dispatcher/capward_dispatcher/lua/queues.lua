-- Waiting jobs. A tenant's jobs that the same workers can run share a queue. Its name is the
-- topic, a tab and the tenant unless that is `default`, and a line feed before each requirement.
--
--   queue:<name>            its jobs, by rank: the most urgent first, and then the oldest
--   topic_queues:<topic>    the topic's queues, by the rank of their first job
--   tenant_queues:<name>    the queues that add requirements to that name
--   waiting                 how many jobs wait, by topic

local groups, run, shared = require 'groups', require 'run', require 'shared'
local sorted, state, store = require 'sorted', require 'state', require 'store'
local tenants = require 'tenants'
local keys, first, put, DEFAULT = shared.keys, sorted.first, sorted.put, shared.default_tenant

-- `unblocked` are the ids that some worker has ceased to hold in this run, and others may wait for.
local queues = {unblocked = {}}

local URGENCY = {[0] = 1, 1, 2, 0} -- by CAP priority: none, interactive, batch, critical
local JOBS = 2 ^ 48

local by_name, topics, changed, sibling_counts = {}, {}, {}, {}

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
    local topic, tenant, needs = name:match('([^\t\n]*)\t?([^\n]*)(.*)')
    queue = {
      name = name, key = keys.queue .. name, topic = topic, counts = topic_named(topic),
      tenant = tenant == '' and DEFAULT or tenant,
      siblings = needs ~= '' and keys.tenant_queues .. name:match('[^\n]*'),
    }
    by_name[name] = queue
  end
  return queue
end

local function queue_of(job)
  local name = job.tenant == DEFAULT and job.topic or job.topic .. '\t' .. job.tenant
  if job.requires then name = name .. '\n' .. table.concat(job.requires, '\n') end
  return by_name[name] or queues.named(name)
end

local function count(queue, by)
  local tenant = tenants.open(queue.tenant)
  queue.counts.waiting, state.waiting = queue.counts.waiting + by, state.waiting + by
  tenant.waiting, changed[queue] = tenant.waiting + by, true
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

-- Why the job cannot wait, or nil. However full the others are, each topic and tenant has room.
function queues.lack_of_room(job)
  local queue = queue_of(job)
  if state.waiting >= run.max_waiting
    and math.min(queue.counts.waiting, tenants.open(job.tenant).waiting) >= run.reserve then
    return 'too many jobs are waiting for workers'
  end
  local key = queue.siblings
  if not key or first(queue.key) then return nil end
  sibling_counts[key] = (sibling_counts[key] or redis.call('ZCARD', key)) + 1
  if sibling_counts[key] > shared.limits.topic_queues then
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
  if queue.siblings then put(queue.siblings, queue.name, rank and 0 or false) end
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
