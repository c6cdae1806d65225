-- Starting a lease or an epoch, and the sweep.

---@type Call, fun(context: Call): Queues, fun(...): Quorum
local context, load_queues, check_quorum = ...
local key, now = context.key, context.now

local SWEEP_BATCH_SIZE = 256
-- Id, replication id, max_lease, end of quarantine, cause. At 65 bytes it also keeps Redis from
-- encoding a small hash as a listpack, which is slow to search.
local EPOCH = '<c8c40ddB'

---@class Leases
local module = {}

---@param field string
---@param value string
local function set(field, value)
  context.sets[#context.sets + 1] = field
  context.sets[#context.sets + 1] = value
end

---A script cannot be rolled back, so a missing permission must be detected before any write.
---@param best_effort boolean
---@param in_cluster boolean
---@return string? rejection
function module.check_server(best_effort, in_cluster)
  if not redis.REDIS_VERSION_NUM then return 'HP_OLD -' end
  local needed = {
    { 'time' }, { 'exists', key }, { 'unlink', key }, { 'hget', key, 'f' },
    { 'hmget', key, 'f' }, { 'hset', key, 'f', 'v' }, { 'hdel', key, 'f' }, { 'hscan', key, '0' },
    { 'hlen', key }, { in_cluster and 'spublish' or 'publish', key .. ':0', 'm' },
  }
  if not best_effort then needed[#needed + 1] = { 'info' } end
  local missing = {}
  for _, command in ipairs(needed) do
    local exists, allowed = pcall(redis.acl_check_cmd, unpack(command))
    if exists and not allowed then missing[#missing + 1] = '+' .. command[1] end
  end
  if #missing > 0 then return 'HP_DENIED ' .. table.concat(missing, ' ') end
  if best_effort then return end
  local info = context.relayed or redis.pcall('INFO', 'cluster', 'stats')
  if type(info) ~= 'string' or not string.find(info, 'sync_full:', 1, true) then return 'HP_BLIND -' end
  if not in_cluster and string.find(info, 'cluster_enabled:1', 1, true) then return 'HP_CLUSTER -' end
end

---@param lease string
---@param record string The lease as stored.
---@param revocation string A ticket's id and a token.
---@return any[] reply
function module.revoke(lease, record, revocation)
  local pending = redis.call('HGET', key, 'R' .. lease) or ''
  if not string.find(pending, revocation, 1, true) then set('R' .. lease, pending .. revocation) end
  local _, _, address = struct.unpack('<ddc16', record)
  context.notifications = { [address] = { 'T', lease, string.sub(revocation, 1, 8), struct.pack('<d', 0) } }
  return {}
end

---Scans the next fields, and deletes expired leases and tickets. It skips malformed fields.
---@return integer removed
function module.sweep()
  local queues = load_queues(context)
  local cursor = redis.call('HGET', key, 'sweep') or '0'
  if #cursor > 19 or not string.find(cursor, '^%d+$') then cursor = '0' end
  local scan = redis.call('HSCAN', key, cursor, 'COUNT', SWEEP_BATCH_SIZE)
  local found, seen, removed = scan[2], {}, 0
  for index = 1, #found, 2 do
    local field, value = found[index], found[index + 1]
    local kind = not seen[field] and string.sub(field, 1, 1)
    seen[field] = true
    if kind == 'L' and #value == 32 and struct.unpack('<d', value) <= now then
      table.insert(context.deletes, field)
      table.insert(context.deletes, 'O' .. string.sub(field, 2))
      table.insert(context.deletes, 'R' .. string.sub(field, 2))
      removed = removed + 1
    elseif kind == 'K' or kind == 'N' then
      local queue = queues.load(value)
      removed = removed + queues.remove_expired(queue)
      local saved = queue.damaged and value or queues.save(queue)
      if not saved then
        table.insert(context.deletes, field)
      elseif saved ~= value then
        set(field, saved)
      end
    end
  end
  set('sweep', scan[1])
  return removed
end

---@param record string The stored epoch.
---@param lease string
---@return any[] reply What the sweep removed, the revocations, and the replica status.
function module.finish_renewal(record, lease)
  local epoch, _, max_lease, initial_quarantine_end, cause = struct.unpack(EPOCH, record)
  local revocations = redis.call('HGET', key, 'R' .. lease)
  if revocations then table.insert(context.deletes, 'R' .. lease) end
  local quorum = check_quorum(context, epoch, false, max_lease, initial_quarantine_end, cause)
  return { module.sweep(), revocations or '', quorum.nodes, quorum.responsive, quorum.syncs, now }
end

---@param record string|false The stored epoch.
---@param replication_id string The server's replication id.
---@param version integer
---@param lease string
---@param length number
---@param max_lease number
---@param owner string
---@param address string
---@return any[] reply The epoch, its max_lease, the quarantine left, its cause, whether it waits
---for a majority to start it, and the replica status.
function module.open(record, replication_id, version, lease, length, max_lease, owner, address)
  local epoch, stored_replication_id, stored_max_lease, initial_quarantine_end, cause
  if record then
    epoch, stored_replication_id, stored_max_lease, initial_quarantine_end, cause =
      struct.unpack(EPOCH, record)
    if stored_max_lease ~= max_lease then return { epoch, stored_max_lease, 0, 0, 0, 1, 0, 0, now } end
  end
  context.grows = true
  local is_new = stored_replication_id ~= replication_id
  if is_new then
    -- Holders from the previous epoch may rely on their leases for up to max_lease.
    initial_quarantine_end = context.replication and now + max_lease or 0
    epoch, cause = lease, record and 1 or 0
    set('format', tostring(version))
    set('epoch', struct.pack(EPOCH, epoch, replication_id, max_lease, initial_quarantine_end, cause))
  end
  local quorum = check_quorum(context, epoch, is_new, max_lease, initial_quarantine_end, cause)
  if is_new and record then redis.call('UNLINK', key) end
  if quorum.quarantine_left == 0 and not redis.call('HGET', key, 'L' .. lease) then
    module.sweep()
    set('L' .. lease, struct.pack('<ddc16', now + length, 0, address))
    set('O' .. lease, owner)
  end
  return {
    epoch, max_lease, quorum.quarantine_left, quorum.cause, quorum.is_unconfirmed and 1 or 0,
    quorum.nodes, quorum.responsive, quorum.syncs, now,
  }
end

return module
