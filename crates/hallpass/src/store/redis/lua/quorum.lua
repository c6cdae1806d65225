-- Counts the data nodes, and rejects new leases while another primary may have live ones.
--
-- A client relies on a lease only if a majority of the nodes confirmed its write. So once a
-- majority has followed this server for max_lease, the leases of any other primary have ended. A
-- replica that followed another primary in between is detected, because it must resynchronize.

---@type Call, string, boolean, number, number, integer
local context, epoch, is_new, max_lease, initial_quarantine_end, cause = ...
local now = context.now

local RECORD, UNCONFIRMED, REPLICA_RETURNED = '<dddddB', 2 ^ 53, 2
-- A replica reports once a second.
local MAX_LAG_SECONDS = 2

---@class Quorum
---@field nodes integer The primary and all replicas that are known.
---@field responsive integer The replicas that have acknowledged recently.
---@field quarantine_left number The remaining quarantine.
---@field cause integer The cause of the quarantine.
---@field is_unconfirmed? boolean Whether the quarantine waits for a majority before it starts.
---@field syncs integer The number of replica synchronizations.
---@field is_newly_detected? boolean Whether this call is the first to detect a resynchronization.
local quorum = {
  nodes = 1, responsive = 0, syncs = 0, cause = cause,
  quarantine_left = math.max(0, initial_quarantine_end - now),
}
if not context.replication then return quorum end

-- A replica that has reconnected is listed twice until its old connection times out.
local lags, online = {}, 0
for line in string.gmatch(context.replication, 'slave%d+:([^\r]*online[^\r]*)') do
  local address = string.match(line, 'ip=[^,]*,port=%d+') or line
  lags[address] = math.min(lags[address] or math.huge, tonumber(string.match(line, 'lag=(%d+)') or 0))
end
for _, lag in pairs(lags) do
  online = online + 1
  if lag <= MAX_LAG_SECONDS then quorum.responsive = quorum.responsive + 1 end
end

-- The client's node count, whether it overrides the stored one, and the client's last write that a
-- majority confirmed.
local client_nodes, is_configured, confirmed_epoch, confirmed_at = cmsgpack.unpack(ARGV[#ARGV])
if confirmed_epoch ~= epoch then confirmed_at = 0 end

local record = redis.call('HGET', context.key, 'quorum')
local nodes, syncs, resync_seen_at, quarantine_end, resync_exempt_until = 1, -1, 0, initial_quarantine_end, 0
if record then
  if #record ~= struct.size(RECORD) then error(redis.error_reply('HP_DAMAGED quorum')) end
  nodes, syncs, resync_seen_at, quarantine_end, resync_exempt_until, cause = struct.unpack(RECORD, record)
end
-- The count never decreases automatically: a failed replica and a promoted one are
-- indistinguishable.
quorum.nodes = math.max(is_configured == 1 and 1 or nodes, client_nodes, online + 1)
if quorum.nodes == 1 then
  if is_new or not record then return quorum end
  confirmed_at = now
end

local stats = context.relayed or redis.call('INFO', 'stats')
quorum.syncs = string.match(stats, 'sync_full:(%d+)') + string.match(stats, 'sync_partial_ok:(%d+)')
if is_new or (quorum.syncs ~= syncs and resync_exempt_until <= now) then
  quorum.is_newly_detected = quarantine_end <= now
  cause = is_new and quorum.cause or quorum.is_newly_detected and REPLICA_RETURNED or cause
  resync_seen_at, quarantine_end, resync_exempt_until = now, UNCONFIRMED, 0
end
if quarantine_end == UNCONFIRMED and confirmed_at >= resync_seen_at then
  quarantine_end = now + max_lease
elseif quarantine_end <= confirmed_at then
  -- No other primary can complete a quarantine this soon after a majority confirmed this one. A
  -- write during this server's own quarantine proves nothing: another primary may have granted
  -- locks then.
  resync_exempt_until = math.max(resync_exempt_until, confirmed_at + max_lease * 0.75)
end

table.insert(context.sets, 'quorum')
table.insert(context.sets,
  struct.pack(RECORD, quorum.nodes, quorum.syncs, resync_seen_at, quarantine_end, resync_exempt_until, cause))
quorum.quarantine_left, quorum.cause = math.max(0, quarantine_end - now), cause
if quarantine_end == UNCONFIRMED then quorum.quarantine_left, quorum.is_unconfirmed = max_lease, true end
return quorum
