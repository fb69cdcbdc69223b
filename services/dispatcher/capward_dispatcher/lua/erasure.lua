-- Erasing a removed tenant's jobs, a slice at a time.

local jobs, lifecycle, payloads = require 'jobs', require 'lifecycle', require 'payloads'
local retention, shared, store = require 'retention', require 'shared', require 'store'
local tenants = require 'tenants'
local keys, LAST = shared.keys, store.digits(shared.limits.slice - 1)
local erasure = {}

-- A live job ends first, which leaves its outcome in the evidence. A later run deletes it.
local function erase(job, ref, name)
  if not job or job.tenant ~= name then return retention.unlist(ref, name, job) end
  if not job.ended then
    local how = {code = 'cancelled', message = 'its tenant was removed', unanswered = true}
    return lifecycle.move(job, 'CANCELLED', how)
  end
  if jobs.is_changed(ref) then return end
  payloads.expire(job, '0')
  if job.idempotency then store.set(retention.idempotency_key(job), false) end
  for _, prefix in ipairs({keys.letter, keys.contested, keys.damaged}) do
    store.set(prefix .. ref, false)
  end
  jobs.delete(ref)
  retention.unlist(ref, name)
end

-- Returns how many jobs it came to.
function erasure.erase(op)
  local tenant = tenants.find(op.tenant)
  if not tenant or tenant.epoch > op.up_to_seq then return 0 end
  local refs = redis.call('ZRANGE', keys.index .. ':' .. op.tenant, '0', LAST)
  local was_closed = tenants.is_closed(tenant) -- else this run may have admitted a job just now
  tenants.close(op.tenant)
  if op.last and was_closed and #refs == 0 then tenants.forget(op.tenant) end
  jobs.prefetch(refs)
  for _, ref in ipairs(refs) do jobs.visit(ref, erase, op.tenant) end
  return was_closed and #refs or #refs + 1
end

return erasure
