-- The operations of a batch on parsed queues. Each takes the index of its first argument in
-- `operations`, and returns the index of the next operation.

---@type Call, Queues, any[], (string|false)[], table<integer, Queue>, any[], string[]
local context, queues, operations, values, parsed, outcomes, fields = ...
local now = context.now

local WAITING, REJECTED, NOT_FOUND, SNAPSHOT, EXISTS = 1, 2, 3, 4, 5

---@param ... any
local function add_outcome(...)
  local items, count = { ... }, #outcomes
  for index = 1, #items do outcomes[count + index] = items[index] end
end

---@param queue_index integer
---@return Queue
local function get_queue(queue_index)
  parsed[queue_index] = parsed[queue_index] or queues.load(values[queue_index])
  return parsed[queue_index]
end

---As `get_queue`, for an operation that adds a ticket. A damaged queue aborts the call before any write.
---@param queue_index integer
---@return Queue
local function require_intact_queue(queue_index)
  local queue = get_queue(queue_index)
  if queue.damaged then
    local encoded = string.gsub(fields[queue_index], '.', function(byte)
      return string.format('%%%02X', string.byte(byte))
    end)
    error(redis.error_reply('HP_DAMAGED ' .. encoded))
  end
  return queue
end

---@param queue Queue
---@param ref string
---@param fixed_lease number
local function poll(queue, ref, fixed_lease)
  queues.remove_expired(queue)
  local ticket = queues.find(queue, ref)
  if not ticket then return add_outcome(NOT_FOUND) end
  if ticket.token == 0 then
    return add_outcome(WAITING, queue.class, math.max(0, queue.alive_until - now))
  end
  if fixed_lease > 0 then
    ticket.fixed_lease_ends_at, ticket.changed = now + fixed_lease, true
    queue.alive_until = math.min(queue.alive_until, now + fixed_lease)
  end
  ticket.needs_notification = nil
  add_outcome(ticket.token)
end

---@param queue_index integer
---@param body string
---@param at_head boolean
---@param fixed_lease number
local function enqueue(queue_index, body, at_head, fixed_lease)
  local queue, ticket = require_intact_queue(queue_index), queues.new_ticket(body)
  if not queues.find(queue, ticket.ref) then
    context.grows = true
    queues.insert_waiting(queue, ticket, at_head)
    queues.grant_admitted(queue)
  end
  poll(queue, ticket.ref, fixed_lease)
end

---@param index integer
---@return integer
local function try_grant(index)
  local fixed_lease, from, to = operations[index], index + 2, index + 1 + 3 * operations[index + 1]
  for entry = from, to, 3 do
    local queue, ticket = require_intact_queue(operations[entry]), queues.new_ticket(operations[entry + 1])
    queues.remove_expired(queue)
    local is_first = operations[entry + 2] == 1 or not queue.first_waiting
    if not (is_first and queues.admits(queue, ticket) or queues.find(queue, ticket.ref)) then
      add_outcome(REJECTED, (entry - from) / 3, queue.class)
      return to + 1
    end
  end
  local token = context.last_token + 1
  context.last_token, context.grows = token, true
  for entry = from, to, 3 do
    local queue, fresh = get_queue(operations[entry]), queues.new_ticket(operations[entry + 1])
    local ticket = queues.remove(queue, fresh.ref) or fresh
    ticket.fixed_lease_ends_at = fixed_lease > 0 and now + fixed_lease or 0
    queues.insert_waiting(queue, ticket, true)
    queues.grant_first(queue, ticket, token)
  end
  add_outcome(token)
  return to + 1
end

---@param index integer
---@return integer
local function update(index)
  local queue = get_queue(operations[index])
  local ticket = queues.find(queue, operations[index + 1])
  local weight, token = operations[index + 2], operations[index + 4]
  if ticket then
    if ticket.token ~= 0 then
      queue.load = queue.load - ticket.weight + weight
      if token > ticket.token then ticket.token, ticket.since = token, now end
    end
    ticket.weight, ticket.request_count, ticket.changed = weight, operations[index + 3], true
    queues.grant_admitted(queue)
  end
  return index + 5
end

---@param index integer
---@return integer
local function list(index)
  local queue, limit, owners = get_queue(operations[index]), operations[index + 1], {}
  queues.remove_expired(queue)
  local first_waiting = queues.find(queue, queue.first_waiting)
  add_outcome(SNAPSHOT, first_waiting and queues.encode_body(first_waiting) or '', 0)
  local count_index = #outcomes
  local ticket = limit > 0 and queues.find(queue, queue.head)
  while ticket and outcomes[count_index] < limit do
    local left, lease = queues.get_expiry(ticket) - now, string.sub(ticket.ref, 2, 9)
    if left > 0 then
      owners[lease] = owners[lease] or redis.call('HGET', context.key, 'O' .. lease) or ''
      local age = math.max(0, now - ticket.since)
      add_outcome(queues.encode_body(ticket), ticket.token, age, left, owners[lease])
      outcomes[count_index] = outcomes[count_index] + 1
    end
    ticket = queues.find(queue, ticket.next)
  end
  return index + 2
end

---@param index integer
---@return boolean all_exist
---@return integer next
local function check_preconditions(index)
  local all_exist, to = true, index + 2 * operations[index]
  for entry = index + 1, to, 2 do
    all_exist = all_exist and queues.find(get_queue(operations[entry]), operations[entry + 1]) ~= nil
  end
  return all_exist, to + 1
end

---@param start_index integer
---@return integer
local function move_to_head(start_index)
  local all_exist, index = check_preconditions(start_index)
  local queue, to = get_queue(operations[index]), index + 2 + operations[index + 2]
  local moved_ticket = queues.find(queue, operations[index + 1])
  if all_exist and moved_ticket and moved_ticket.token == 0 then
    for entry = to, index + 2, -1 do
      local ticket = queues.remove(queue, entry == index + 2 and moved_ticket.ref or operations[entry])
      if ticket then
        ticket.token, ticket.fixed_lease_ends_at = 0, 0
        queues.insert_waiting(queue, ticket, true)
      end
    end
    queues.grant_admitted(queue)
  end
  return to + 1
end

---@class Operations
local module = {}

---@param queue_index integer
---@param body string
function module.enqueue_at_tail(queue_index, body)
  enqueue(queue_index, body, false, 0)
end

---@param queue_index integer
---@param ref string
function module.remove_ticket(queue_index, ref)
  local queue = get_queue(queue_index)
  queues.remove(queue, ref)
  queues.grant_admitted(queue)
end

---@param code_index integer
---@return integer
function module.apply(code_index)
  local code, index = operations[code_index], code_index + 1
  if code == 3 then -- TRY_GRANT
    return try_grant(index)
  elseif code == 4 then -- ENQUEUE
    enqueue(operations[index], operations[index + 1], operations[index + 2] == 1, operations[index + 3])
    return index + 4
  elseif code == 5 then -- UPDATE
    return update(index)
  elseif code == 6 then -- POLL
    poll(get_queue(operations[index]), operations[index + 1], operations[index + 2])
    return index + 3
  elseif code == 7 then -- LIST
    return list(index)
  elseif code == 8 then -- CHECK_EXISTS
    local all_exist, after = check_preconditions(index)
    add_outcome(EXISTS, all_exist and 1 or 0)
    return after
  end
  return move_to_head(index)
end

---Puts the parsed queues back into `values`.
function module.save()
  for queue_index, queue in pairs(parsed) do
    if not queue.damaged then values[queue_index] = queues.save(queue) end
  end
end

return module
