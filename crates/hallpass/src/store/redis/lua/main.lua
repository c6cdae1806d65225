-- The entry point: checks the server, the epoch and the lease, and does all writes at the end.
--
-- Fields of the hash:
--   format, epoch, token, sweep   the namespace's metadata
--   quorum                        what is known of the replicas
--   L<lease>, O<lease>            a lease's end, last batch and notification address; its owner
--   R<lease>                      its revocations
--   K<name>, N<name>              a queue: its only ticket, or the ends of a list
--   T<lease><id>                  a ticket in a list
--
-- The arguments a1 to a5 depend on the call:
--   open      lease length, max_lease, token floor, owner, notification address
--   batch     batch number, whether it is chained, notification address, last applied batch
--   renew     lease length, last applied batch
--   revoke    the revocation
--   inspect   the kind of query
--
-- Errors start with HP_. HP_BLIND means that the script cannot read INFO, and HP_EFFORT that the
-- namespace has the other value of best_effort.
local call_name, version, best_effort, in_cluster, epoch, lease, a1, a2, a3, a4, a5 = cmsgpack.unpack(ARGV[1])
local key, call = KEYS[1], redis.call

---@class Call
---@field key string
---@field now number Microseconds.
---@field last_token number
---@field sets string[] Fields and values to write.
---@field deletes string[] Fields to delete.
---@field grows? boolean Whether the call adds a ticket or a lease.
---@field notifications? table<string, string[]> By address.
---@field leases? table<string, LeaseRecord>
---@field replication? string The server's INFO, unless best_effort is on.
---@field relayed? string The INFO that the client read, where a script may not.
local context = { key = key, now = 0, last_token = 0, sets = {}, deletes = {}, relayed = relayed }

if call_name == 'open' then
  local rejection = lease_module(context).check_server(best_effort == 1, in_cluster == 1)
  if rejection then return redis.error_reply(rejection) end
end

-- This placeholder is stored in the epoch record, so it must not change.
local replication_id = 'best effort: the run is not checked     '
if best_effort == 0 then
  local info = relayed or redis.pcall('INFO', 'replication')
  if type(info) ~= 'string' then return redis.error_reply('HP_BLIND -') end
  if not string.find(info, 'role:master', 1, true) then return redis.error_reply('HP_REPLICA -') end
  -- The replication id changes with every restart and promotion.
  local _, label_end = string.find(info, 'master_replid:', 1, true)
  if not label_end then return redis.error_reply('HP_BLIND -') end
  replication_id, context.replication = string.sub(info, label_end + 1, label_end + 40), info
end

local time = call('TIME')
local now = time[1] * 1000000 + time[2]
local lease_field = 'L' .. lease
local header = call('HMGET', key, 'format', 'epoch', 'token', lease_field)
if header[1] and tonumber(header[1]) ~= version then
  return redis.error_reply('HP_FORMAT ' .. string.sub(header[1], 1, 20))
end
local is_valid = header[1] and #(header[2] or '') == 65 and #(header[3] or '') == 8
if not is_valid and call('EXISTS', key) == 1 then return redis.error_reply('HP_FOREIGN -') end
context.now = now
-- Tokens never fall behind the clock, so they keep increasing when the counter is lost.
context.last_token = math.max(now, header[3] and struct.unpack('<d', header[3]) or 0)

if (call_name == 'open' or call_name == 'inspect') and header[2] then
  local is_best_effort = string.sub(header[2], 9, 12) == 'best'
  if is_best_effort ~= (best_effort == 1) then return redis.error_reply('HP_EFFORT -') end
end

local reply
if call_name == 'open' then
  context.last_token = math.max(context.last_token, a3)
  reply = lease_module(context, queue_module, quorum_module)
    .open(header[2], replication_id, version, lease, a1, a2, a4, a5)
elseif call_name == 'inspect' then
  local inspect = inspect_module(context, queue_module(context), quorum_module)
  return cmsgpack.pack(inspect(header[2], replication_id, a1, { cmsgpack.unpack(ARGV[2]) }))
elseif call_name == 'revoke' then
  if not header[4] then return cmsgpack.pack({}) end
  reply = lease_module(context).revoke(lease, header[4], a1)
else
  if not header[2] or string.sub(header[2], 1, 48) ~= epoch .. replication_id then
    return redis.error_reply('HP_EPOCH -')
  end
  local ends_at, last_batch, address = 0, 0, ''
  if header[4] then ends_at, last_batch, address = struct.unpack('<ddc16', header[4]) end
  if ends_at <= now then return redis.error_reply('HP_LEASE -') end
  -- Under best_effort, a release lost in a failover would block its name until the lease ends.
  local min_last_batch = call_name == 'batch' and a4 or a2
  if min_last_batch and last_batch < min_last_batch then return redis.error_reply('HP_EPOCH -') end
  if call_name == 'batch' then
    if a1 <= last_batch or (a2 == 1 and a1 ~= last_batch + 1) then
      return redis.error_reply('HP_ORDER -')
    end
    context.sets = { lease_field, struct.pack('<ddc16', ends_at, a1, a3) }
    context.leases = { [lease] = { ends_at = ends_at, address = a3 } }
    reply = batch_module(context, operations_module, queue_module)
  elseif call_name == 'renew' then
    ends_at = math.max(ends_at, now + a1)
    context.sets = { lease_field, struct.pack('<ddc16', ends_at, last_batch, address) }
    reply = lease_module(context, queue_module, quorum_module).finish_renewal(header[2], lease)
  else
    context.deletes = { lease_field, 'O' .. lease, 'R' .. lease }
    reply = {}
  end
end

local sets, deletes = context.sets, context.deletes
sets[#sets + 1] = 'token'
sets[#sets + 1] = struct.pack('<d', context.last_token)
-- A full server rejects a script only if its first write grows the data. So a call that adds
-- something is rejected entirely, while releases and renewals succeed.
local first, first_items, second, second_items = 'HSET', sets, 'HDEL', deletes
if not context.grows then
  deletes[1] = deletes[1] or ''
  first, first_items, second, second_items = 'HDEL', deletes, 'HSET', sets
end
-- Lua unpacks fewer than 8000 values at once.
for from = 1, #first_items, 4000 do
  call(first, key, unpack(first_items, from, math.min(from + 3999, #first_items)))
end
for from = 1, #second_items, 4000 do
  call(second, key, unpack(second_items, from, math.min(from + 3999, #second_items)))
end
if context.notifications then
  -- PUBLISH would go to every node of a Cluster.
  local publish = in_cluster == 1 and 'SPUBLISH' or 'PUBLISH'
  for address, notifications in pairs(context.notifications) do
    call(publish, key .. ':' .. address, table.concat(notifications))
  end
end
return cmsgpack.pack(reply)
