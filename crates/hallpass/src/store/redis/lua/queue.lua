-- A queue: a doubly linked list of tickets, the granted ones first.
--
-- A stored ticket is the body that its client encoded (reference, class, weight, limit, request
-- count, payload) and a trailer (token, since, end of fixed lease). If a queue has only one ticket
-- and that is granted, the ticket is the queue's whole value.

---@type Call
local context = ...
local key, now = context.key, context.now
local leases = context.leases or {}

local NEVER = 2 ^ 53

---@class LeaseRecord
---@field ends_at number 0 if it is gone.
---@field address string

---@class Ticket
---@field ref string Also the field that it is stored under in a list.
---@field class integer
---@field weight integer
---@field limit integer
---@field request_count integer
---@field payload string
---@field token number 0 while it waits.
---@field since number
---@field fixed_lease_ends_at number 0 if it has no fixed lease.
---@field previous string|false
---@field next string|false
---@field stored boolean Whether it has a field of its own.
---@field changed boolean
---@field removed boolean
---@field needs_notification? boolean Whether it was granted, and its client has not been notified.

---@class Queue
---@field head string|false
---@field first_waiting string|false
---@field tail string|false
---@field class integer The class of the granted tickets.
---@field load number The sum of their weights.
---@field alive_until number None of them ends before this.
---@field is_list boolean Whether it was stored as a list.
---@field damaged? boolean Whether its stored value is malformed.
---@field tickets table<string, Ticket> Those that have been read or added.

---@class Queues
local module = {}

---@param ticket Ticket
---@return LeaseRecord
local function get_lease(ticket)
  local id = string.sub(ticket.ref, 2, 9)
  if not leases[id] then
    local record, ends_at, address, _ = redis.call('HGET', key, 'L' .. id), 0, '', nil
    if record then ends_at, _, address = struct.unpack('<ddc16', record) end
    leases[id] = { ends_at = ends_at, address = address }
  end
  return leases[id]
end

---@param ticket Ticket
---@return number
local function get_expiry(ticket)
  local fixed_lease_ends_at = ticket.fixed_lease_ends_at > 0 and ticket.fixed_lease_ends_at or NEVER
  return math.min(get_lease(ticket).ends_at, fixed_lease_ends_at)
end

---@param body string
---@return Ticket
local function new_ticket(body)
  local ref, class, weight, limit, request_count, payload_index = struct.unpack('<c17I4I4I4I4', body)
  return {
    ref = ref, class = class, weight = weight, limit = limit, request_count = request_count,
    payload = string.sub(body, payload_index), token = 0, since = now, fixed_lease_ends_at = 0,
    previous = false, next = false, stored = false, changed = false, removed = false,
  }
end

---@param bytes string
---@return Ticket
local function decode(bytes)
  local ticket = new_ticket(string.sub(bytes, 1, -25))
  ticket.token, ticket.since, ticket.fixed_lease_ends_at = struct.unpack('<ddd', bytes, #bytes - 23)
  return ticket
end

---@param ticket Ticket
---@return string
local function encode_body(ticket)
  local numbers = struct.pack('<I4I4I4I4', ticket.class, ticket.weight, ticket.limit, ticket.request_count)
  return ticket.ref .. numbers .. ticket.payload
end

---@param ticket Ticket
---@return string
local function encode(ticket)
  return encode_body(ticket) .. struct.pack('<ddd', ticket.token, ticket.since, ticket.fixed_lease_ends_at)
end

---@param queue Queue
---@param ref string|false
---@return Ticket?
local function find(queue, ref)
  if not ref then return nil end
  local ticket = queue.tickets[ref]
  if not ticket and queue.is_list then
    local record = redis.call('HGET', key, ref)
    if record then
      local bytes, previous, next = cmsgpack.unpack(record)
      ticket = decode(bytes)
      ticket.previous, ticket.next, ticket.stored = previous, next, true
      queue.tickets[ref] = ticket
    end
  end
  return ticket and not ticket.removed and ticket or nil
end

---Makes `left` and `right` neighbours. Either may be an end of the list.
---@param queue Queue
---@param left string|false
---@param right string|false
local function link(queue, left, right)
  local before, after = find(queue, left), find(queue, right)
  if before then before.next, before.changed = right, true else queue.head = right end
  if after then after.previous, after.changed = left, true else queue.tail = left end
end

---@param queue Queue
---@param ticket Ticket
---@param at_head boolean
function module.insert_waiting(queue, ticket, at_head)
  local after = at_head and find(queue, queue.first_waiting)
  local previous = queue.tail
  if after then previous = after.previous end
  queue.tickets[ticket.ref], ticket.removed = ticket, false
  link(queue, previous, ticket.ref)
  link(queue, ticket.ref, after and after.ref or false)
  if at_head or not queue.first_waiting then queue.first_waiting = ticket.ref end
end

---@param queue Queue
---@param ref string
---@return Ticket?
local function remove(queue, ref)
  local ticket = find(queue, ref)
  if not ticket then return nil end
  link(queue, ticket.previous, ticket.next)
  if queue.first_waiting == ref then queue.first_waiting = ticket.next end
  if ticket.token ~= 0 then queue.load = queue.load - ticket.weight end
  ticket.removed, ticket.needs_notification = true, nil
  return ticket
end

---Evaluates the admission rule that the client encoded in the ticket.
---@param queue Queue
---@param ticket Ticket
---@return boolean
local function admits(queue, ticket)
  return queue.load == 0 or (queue.class == ticket.class and queue.load < ticket.limit)
end

---@param queue Queue
---@param ticket Ticket The first waiting one.
---@param token number
local function grant_first(queue, ticket, token)
  queue.alive_until = math.min(get_expiry(ticket), queue.load == 0 and NEVER or queue.alive_until)
  queue.class, queue.load = ticket.class, queue.load + ticket.weight
  queue.first_waiting = ticket.next
  ticket.token, ticket.since, ticket.changed = token, now, true
end

---Grants the waiting tickets that are admitted.
---@param queue Queue
local function grant_admitted(queue)
  local ticket = find(queue, queue.first_waiting)
  while ticket do
    if get_lease(ticket).ends_at <= now then
      remove(queue, ticket.ref)
    elseif admits(queue, ticket) then
      grant_first(queue, ticket, context.last_token + 1)
      context.last_token, ticket.needs_notification = context.last_token + ticket.request_count, true
    else
      return
    end
    ticket = find(queue, queue.first_waiting)
  end
end

---Removes the expired granted tickets, and grants the waiting tickets that are then admitted.
---@param queue Queue
---@return integer removed
function module.remove_expired(queue)
  local removed = 0
  if queue.alive_until <= now then
    queue.alive_until = NEVER
    local ticket = find(queue, queue.head)
    while ticket and ticket.token ~= 0 do
      local ends_at = get_expiry(ticket)
      if ends_at <= now then
        remove(queue, ticket.ref)
        removed = removed + 1
      else
        queue.alive_until = math.min(queue.alive_until, ends_at)
      end
      ticket = find(queue, ticket.next)
    end
  end
  grant_admitted(queue)
  return removed
end

---@param value string
---@return boolean Whether it is a queue that consists of one granted ticket.
local function is_inline_ticket(value)
  return #value >= 57 and string.byte(value) == 84 -- T
end

---A malformed value loads as an empty queue that is marked `damaged`. Never save that one.
---@param value string|false
---@return Queue
function module.load(value)
  local queue = {
    head = false, first_waiting = false, tail = false, class = 0, load = 0, alive_until = 0,
    is_list = false, tickets = {},
  }
  if not value then return queue end
  if is_inline_ticket(value) then
    local ticket = decode(value)
    queue.head, queue.tail, queue.tickets[ticket.ref] = ticket.ref, ticket.ref, ticket
    queue.class, queue.load = ticket.class, ticket.weight
    return queue
  end
  local is_decoded, head, first_waiting, tail, class, load, alive_until =
    pcall(cmsgpack.unpack, string.sub(value, 2))
  -- A list starts with its head's reference, as a MessagePack string of 17 bytes.
  if is_decoded and alive_until and string.sub(value, 1, 3) == 'Q\177T' then
    queue.head, queue.first_waiting, queue.tail = head, first_waiting, tail
    queue.class, queue.load, queue.alive_until, queue.is_list = class, load, alive_until, true
  else
    queue.damaged = true
  end
  return queue
end

---Plans the writes and notifications for its tickets, and returns the queue's own value.
---@param queue Queue
---@return string|false
function module.save(queue)
  local inline_ticket = queue.head == queue.tail and not queue.first_waiting and find(queue, queue.head)
  local sets, deletes = context.sets, context.deletes
  for ref, ticket in pairs(queue.tickets) do
    if ticket.removed or ticket == inline_ticket then
      if ticket.stored then deletes[#deletes + 1] = ref end
    elseif ticket.changed then
      sets[#sets + 1] = ref
      sets[#sets + 1] = cmsgpack.pack(encode(ticket), ticket.previous, ticket.next)
    end
    if ticket.needs_notification then
      local address = get_lease(ticket).address
      context.notifications = context.notifications or {}
      context.notifications[address] = context.notifications[address] or {}
      table.insert(context.notifications[address], ref .. struct.pack('<d', ticket.token))
    end
  end
  if inline_ticket then return encode(inline_ticket) end
  return queue.head and 'Q' .. cmsgpack.pack(
    queue.head, queue.first_waiting, queue.tail, queue.class, queue.load, queue.alive_until)
end

module.admits, module.encode_body = admits, encode_body
module.grant_admitted, module.grant_first = grant_admitted, grant_first
module.get_expiry, module.find, module.new_ticket, module.remove = get_expiry, find, new_ticket, remove
module.is_inline_ticket = is_inline_ticket
return module
