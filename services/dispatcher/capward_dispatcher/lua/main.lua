-- One run: apply the operations, fill free slots, and commit it all with what is to be announced.
-- Returns the two outbox entries and an `Answer`; no answer if this run has been made before.

local run, shared = require 'run', require 'shared'
local keys = shared.keys

local format = redis.call('GET', keys.format)
if format and format ~= shared.format then return redis.error_reply('FORMAT ' .. format) end
local earlier = redis.call('HMGET', keys.outbox, run.id, run.placed_id)
if earlier[1] or earlier[2] then return {earlier[1], earlier[2], ''} end

local admission, clock, commands = require 'admission', require 'clock', require 'commands'
local jobs, outbox, queues = require 'jobs', require 'outbox', require 'queues'
local reports, retention, sorted = require 'reports', require 'retention', require 'sorted'
local state, store, workers = require 'state', require 'store', require 'workers'

-- By the name of each record in operations.py. What a function returns is the reply.
local OPERATIONS = {
  Admit = admission.admit,
  ApplyReport = reports.apply,
  ApplyVerdict = reports.apply_verdict,
  Cancel = commands.cancel,
  ClearEntries = outbox.clear,
  DeleteLetter = commands.delete_letter,
  DenyWaiting = commands.deny_waiting,
  DoubtWorker = workers.doubt,
  NoteBroker = workers.note_broker,
  SetAside = commands.set_aside,
  Tick = function(op) return require('tick')(op) end,
  UndoSend = reports.undo_send,
  UpdateWorker = workers.update,
}

local function prefetch()
  local ids, copies = {}, {}
  for _, op in ipairs(run.ops) do
    local about = op.job or op.report or op.verdict and op
    if about then ids[#ids + 1] = about.id end
    if op.job then copies[#copies + 1] = op.job.input end
  end
  jobs.prefetch(ids)
  admission.check_copies(copies)
end

local answer = {replied = {}, replies = {}, clock = clock.steady}

local ok, fault = pcall(function()
  prefetch()
  for position, op in ipairs(run.ops) do
    local reply, n = OPERATIONS[op.op](op), #answer.replies + 1
    if reply then answer.replied[n], answer.replies[n] = position - 1, reply end
  end
  answer.more = require('schedule')()
end)
if not ok then
  local cause = type(fault) == 'table' and fault.err or tostring(fault)
  return redis.error_reply((jobs.at_fault and 'JOB ' .. jobs.at_fault or 'BUG') .. ' ' .. cause)
end

queues.save()
retention.save()
local entry, placed_entry = outbox.save()
store.set(keys.state, cmsgpack.pack(state))
store.commit()
sorted.commit()
store.commit_last()
answer.refusals, answer.validations, answer.seq = outbox.refusals, outbox.validations, state.seq
return {entry, placed_entry, cmsgpack.pack(answer)}
