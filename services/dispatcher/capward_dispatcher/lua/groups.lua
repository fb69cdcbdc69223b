-- Groups of interchangeable workers. A group's id is a digest of its definition, which therefore
-- never changes: what its workers offer, whom they serve, and its topics with their terms.
--
--   groups          each group's size, offers, topics and, unless it serves all, tenants
--   routes          for each topic, its groups and their terms
--   ready:<group>   the queues that the group may serve, by the rank of their first job
--
-- So a free slot finds its job, and a new job its slot, without a look at any other queue.

local run, shared, sorted = require 'run', require 'shared', require 'sorted'
local state, store = require 'state', require 'store'
local keys = shared.keys
local groups = {}

local records, routes = store.records(keys.groups), store.records(keys.routes)

-- The group's record grows with its topics, so the terms say whether its tenants have to be read.
local function can_serve(id, terms, queue_name)
  if terms.some_tenants then
    local tenant = queue_name:match('^[^\t\n]*\t([^\n]*)') or shared.default_tenant
    if not records.get(id).tenants[tenant] then return false end
  end
  for need in queue_name:gmatch('\n([^\n]*)') do
    if not records.get(id).offers[need] then return false end
  end
  return true
end

local function create(id, definition)
  local group = {size = 0, offers = {}, topics = {}}
  records.put(id, group)
  for _, offer in ipairs(definition.offers) do group.offers[offer] = true end
  for _, tenant in ipairs(definition.tenants) do
    group.tenants = group.tenants or {}
    group.tenants[tenant] = true
  end
  for topic, terms in pairs(definition.topics) do
    group.topics[#group.topics + 1] = topic
    local route = routes.get(topic) or {}
    route[id], terms.some_tenants = terms, group.tenants and true
    routes.put(topic, route)
    local flat = redis.call('ZRANGE', keys.topic_queues .. topic, '0', '-1', 'WITHSCORES')
    for i = 1, #flat, 2 do
      if can_serve(id, terms, flat[i]) then
        sorted.put(keys.ready .. id, flat[i], tonumber(flat[i + 1]))
      end
    end
  end
  return group
end

-- False if the group is not known, and the run does not define it.
function groups.join(id)
  local group = records.get(id) or run.groups[id] and create(id, run.groups[id])
  if not group then return false end
  group.size = group.size + 1
  records.put(id, group)
  return true
end

function groups.leave(id)
  local group = records.get(id)
  group.size = group.size - 1
  records.put(id, group.size > 0 and group)
  if group.size > 0 then return end
  for _, topic in ipairs(group.topics) do
    local route = routes.get(topic)
    route[id] = nil
    routes.put(topic, next(route) ~= nil and route)
  end
  sorted.delete(keys.ready .. id)
  state.woken[id] = nil
end

-- The groups that may serve a queue, each with its terms and the keys of its two indexes.
function groups.serving(queue)
  local found = {}
  for id, terms in pairs(routes.get(queue.topic) or {}) do
    if can_serve(id, terms, queue.name) then
      found[#found + 1] = {id = id, terms = terms, ready = keys.ready .. id, free = keys.free .. id}
    end
  end
  return found
end

return groups
