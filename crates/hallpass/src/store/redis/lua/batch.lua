-- Applies the operations of a batch. This is the fast path, which acquires and releases uncontended
-- names without parsing. Everything else goes to operations.lua.

---@type Call, fun(...): Operations, fun(context: Call): Queues
local context, load_operations, load_queues = ...

local ENQUEUE_SERIES, REMOVE_SERIES, TRY_GRANT, ALL_GRANTED = 1, 2, 3, 6
local pack, sub = struct.pack, string.sub

---@type any[], any[]
local fields, operations = { cmsgpack.unpack(ARGV[2]) }, { cmsgpack.unpack(ARGV[3]) }
if type(fields[1]) == 'table' then fields = fields[1] end
if type(operations[1]) == 'table' then operations = operations[1] end

---@type (string|false)[] The value of each field, as the operations so far have left it.
local values = {}
for from = 1, #fields, 4000 do
  local chunk = redis.call('HMGET', context.key, unpack(fields, from, math.min(from + 3999, #fields)))
  if from == 1 then
    values = chunk
  else
    for index = 1, #chunk do values[from + index - 1] = chunk[index] end
  end
end

---@type table<integer, Queue> The fields that have been parsed.
local parsed = {}
local outcomes = {}
---@type Operations?
local slow_path

---@return Operations
local function get_slow_path()
  slow_path = slow_path
    or load_operations(context, load_queues(context), operations, values, parsed, outcomes, fields)
  return slow_path
end

local index, last = 1, #operations
while index <= last do
  local code, queue_index = operations[index], operations[index + 1]
  if code == ENQUEUE_SERIES then
    local rest_of_body, after = operations[index + 3], index + 4 + operations[index + 2]
    index = index + 4
    while index < after do
      if values[queue_index] or parsed[queue_index] then
        get_slow_path().enqueue_at_tail(queue_index, operations[index] .. rest_of_body)
        index, queue_index = index + 1, queue_index + 1
      else
        -- Tickets for free names share one token, so they differ only in their references.
        local token, from = context.last_token + 1, index
        local rest = rest_of_body .. pack('<ddd', token, context.now, 0)
        repeat
          values[queue_index] = operations[index] .. rest
          index, queue_index = index + 1, queue_index + 1
        until index == after or values[queue_index] or parsed[queue_index]
        context.last_token, context.grows = token, true
        local count = #outcomes
        outcomes[count + 1], outcomes[count + 2], outcomes[count + 3] = ALL_GRANTED, token, index - from
      end
    end
  elseif code == REMOVE_SERIES then
    local after = index + 3 + operations[index + 2]
    index = index + 3
    while index < after do
      local value = values[queue_index]
      if value and not parsed[queue_index] and sub(value, 1, 17) == operations[index] then
        values[queue_index] = false
      else
        get_slow_path().remove_ticket(queue_index, operations[index])
      end
      index, queue_index = index + 1, queue_index + 1
    end
  else
    local free = code == TRY_GRANT
    local fixed_lease = operations[index + 1]
    local from, to = index + 3, free and index + 2 + 3 * operations[index + 2] or 0
    for entry = from, to, 3 do
      if values[operations[entry]] or parsed[operations[entry]] then free = false end
    end
    if free then
      local token = context.last_token + 1
      local trailer = pack('<ddd', token, context.now, fixed_lease > 0 and context.now + fixed_lease or 0)
      for entry = from, to, 3 do values[operations[entry]] = operations[entry + 1] .. trailer end
      context.last_token, context.grows, outcomes[#outcomes + 1] = token, true, token
      index = to + 1
    else
      index = get_slow_path().apply(index)
    end
  end
end

if slow_path then slow_path.save() end
local sets, deletes = context.sets, context.deletes
local set_count, delete_count = #sets, #deletes
for queue_index = 1, #fields do
  local value = values[queue_index]
  if value then
    sets[set_count + 1], sets[set_count + 2] = fields[queue_index], value
    set_count = set_count + 2
  else
    delete_count = delete_count + 1
    deletes[delete_count] = fields[queue_index]
  end
end
return outcomes
