-- One run: apply the operations, fill free slots, and put all that must be told in one outbox
-- entry. Returns the entry and an answer; only the entry if this run has been made before.

local earlier = call('HGET', OUTBOX, run.id)
if earlier then return {earlier, ''} end

local named, replies = {}, {}
for _, op in ipairs(run.ops) do
  if op[1] == 'admit' or op[1] == 'report' then named[#named + 1] = op[2].id end
end
prefetch(named)
for i, op in ipairs(run.ops) do replies[i] = ops[op[1]](op[2]) or false end
keep_samples()
schedule()
note_expiries()

local entry = ''
if #kinds > 0 then
  entry = pack({now, kinds, texts, codes})
  hset(OUTBOX, run.id, entry)
  zset(LEASES, run.id, now + run.lease)
end
write_everything()

local waiting, refusals = {}, {}
for lane in pairs(lanes) do waiting[#waiting + 1] = lane end
for code, number in pairs(counts) do refusals[#refusals + 1] = {code, number} end
return {entry, pack({replies, waiting, refusals, more})}
