-- Reads queues for an inspector. It writes nothing, so it starts no epoch.

---@type Call, Queues, fun(...): Quorum
local context, queues, check_quorum = ...
local key, now = context.key, context.now

-- The states of a namespace: it grants locks, it is in quarantine, or its next client starts one.
local OPEN, QUARANTINED, UNOPENED = 0, 1, 2
local NAME, PAGE = 1, 2
local SCAN_COUNT = 64
local CURSOR_INDEX, NAMES_INDEX = 5, 6

---@type any[], table<string, string>
local reply, owners = {}, {}

---Adds a name, whether it has waiters, the first unread ticket, a count and that many tickets.
---@param name string
---@param queue Queue
---@param ticket Ticket?
---@param limit integer
---@return integer read
local function add_segment(name, queue, ticket, limit)
  local index, read, count_listed, rest = #reply, 0, 0, ticket and ticket.ref
  local last = index + 4
  reply[index + 1], reply[index + 2] = name, queue.first_waiting and 1 or 0
  reply[index + 3], reply[index + 4] = '', 0
  while ticket do
    local left, lease = queues.get_expiry(ticket) - now, string.sub(ticket.ref, 2, 9)
    if left > 0 then
      owners[lease] = owners[lease] or redis.call('HGET', key, 'O' .. lease) or ''
      reply[last + 1], reply[last + 2] = queues.encode_body(ticket), ticket.token
      reply[last + 3], reply[last + 4], reply[last + 5] = math.max(0, now - ticket.since), left, owners[lease]
      last, count_listed = last + 5, count_listed + 1
    end
    read, rest = read + 1, ticket.next
    ticket = read < limit and queues.find(queue, rest) or nil
  end
  reply[index + 3], reply[index + 4] = rest or '', count_listed
  return read
end

---An inline ticket is tested without parsing.
---@param value string A queue as stored.
---@param contended boolean
---@param granted_before number
---@return boolean
local function may_match(value, contended, granted_before)
  if not queues.is_inline_ticket(value) then
    local queue = queues.load(value)
    if contended and queue.first_waiting then return true end
    local head = queues.find(queue, queue.head)
    return head ~= nil and (head.since <= granted_before or contended and head.request_count > 1)
  end
  if struct.unpack('<d', value, #value - 15) <= granted_before then return true end
  -- Coalesced readers each add to the weight. Other coalesced requests hold one at a time.
  local weight, _, request_count = struct.unpack('<I4I4I4', value, 22)
  return contended and request_count > 1 and request_count ~= weight
end

---@param cursor string
---@param contended integer
---@param min_age number
---@param per_name integer
---@param max_tickets integer
---@param max_fields integer
local function add_page(cursor, contended, min_age, per_name, max_tickets, max_fields)
  local fields, names, tickets, scans, is_first_page = 0, 0, 0, 0, cursor == '0'
  local granted_before = min_age == 0 and math.huge or now - min_age
  repeat
    local scan = redis.call('HSCAN', key, cursor, 'COUNT', SCAN_COUNT)
    local found = scan[2]
    for index = 1, #found, 2 do
      if string.byte(found[index]) == 75 then -- K
        names = names + 1
        if may_match(found[index + 1], contended == 1, granted_before) then
          local queue = queues.load(found[index + 1])
          local head = queues.find(queue, queue.head)
          tickets = tickets + add_segment(string.sub(found[index], 2), queue, head, per_name)
        end
      end
    end
    cursor, fields, scans = scan[1], fields + #found / 2, scans + 1
  until cursor == '0' or tickets >= max_tickets or scans * SCAN_COUNT >= max_fields
  if not (is_first_page and cursor == '0') then
    -- A scan returns fields in hash order, so these are an unbiased sample.
    names = math.floor(redis.call('HLEN', key) * names / math.max(1, fields))
  end
  reply[CURSOR_INDEX], reply[NAMES_INDEX] = cursor, names
end

---@param record string|false The stored epoch.
---@param replication_id string The server's replication id.
---@param kind integer
---@param arguments any[]
---@return any[] reply State, cause, quarantine left, max_lease, cursor, names, the replica status, and the
---segments.
return function(record, replication_id, kind, arguments)
  local epoch, stored_replication_id, max_lease, initial_quarantine_end, cause = '', '', 0, 0, 0
  if record then
    epoch, stored_replication_id, max_lease, initial_quarantine_end, cause =
      struct.unpack('<c8c40ddB', record)
  end
  local is_new = stored_replication_id ~= replication_id
  if is_new then cause = record and 1 or 0 end
  local quorum = check_quorum(context, epoch, is_new, max_lease, initial_quarantine_end, cause)
  local state = quorum.quarantine_left > 0 and QUARANTINED or OPEN
  if context.replication and (is_new or quorum.is_newly_detected) then state = UNOPENED end
  reply = {
    state, quorum.cause, quorum.quarantine_left, max_lease, '0', 0,
    quorum.nodes, quorum.responsive, quorum.syncs, now,
  }
  if is_new then return reply end
  if kind == NAME then
    local name, from, limit = unpack(arguments)
    local queue = queues.load(redis.call('HGET', key, 'K' .. name))
    local start = queues.find(queue, from ~= '' and from or queue.head)
    if start then add_segment(name, queue, start, limit) end
  elseif kind == PAGE then
    add_page(unpack(arguments))
  end
  return reply
end
