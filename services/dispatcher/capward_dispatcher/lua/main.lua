-- One run: apply the operations, fill free slots, and put all that must be told in the outbox.
-- Placed jobs get an entry of their own, so that nothing else waits for the evaluator. Returns
-- both entries and an answer; no answer if this run has been made before.

local earlier = call('HMGET', OUTBOX, run.id, run.placed_id)
if earlier[1] or earlier[2] then return {earlier[1], earlier[2], ''} end

local named, replies = {}, {}
for _, op in ipairs(run.ops) do
  if op[1] == 'admit' or op[1] == 'report' then named[#named + 1] = op[2].id end
end
prefetch(named)
for i, op in ipairs(run.ops) do replies[i] = ops[op[1]](op[2]) or false end
keep_samples()
schedule()
note_expiries()

local function leave_entry(id)
  if #kinds == 0 then return '' end
  local entry = pack({now, kinds, texts, codes})
  hset(OUTBOX, id, entry)
  zset(LEASES, id, now + run.lease)
  kinds, texts, codes = {}, {}, {}
  return entry
end

local entry = leave_entry(run.id)
for _, text in ipairs(placed) do tell('send', text) end
local placed_entry = leave_entry(run.placed_id)
write_everything()

local waiting, refusals = {}, {}
for lane in pairs(lanes) do waiting[#waiting + 1] = lane end
for code, number in pairs(counts) do refusals[#refusals + 1] = {code, number} end
return {entry, placed_entry, pack({replies, waiting, refusals, more})}
