-- Takes, renews and removes entries in the format of Redisson's locks.
--
-- An entry is that of a read-write lock. Redisson's other locks wait while the hash exists, so it
-- excludes every kind. Its owner is PREFIX:SET:TOKEN, with the token of the store's grant.

local prefix, lease, in_cluster, updates_token_counter = ARGV[1], ARGV[2], ARGV[3] == '1', ARGV[4] == '1'
local call = redis.call

local DONE, MISSING, BUSY, NOT_A_LOCK = 0, 1, 2, 3
-- How long a release blocks hallpass from a name that a JVM waits for. Otherwise the next hallpass
-- waiter, which needs no wake-up, would always win.
local YIELD_MILLIS = '5'

---@type number[]
local response = {}
---@type string?
local clock

---Runs a command, and returns false if the key has another type.
---@param ... string
---@return any
local function call_typed(...)
  local value = redis.pcall(...)
  if type(value) ~= 'table' or not value.err then return value end
  if not string.find(value.err, 'WRONGTYPE', 1, true) then error(value) end
  return false
end

---@param name string
---@return string
local function to_hash_tag(name)
  return string.find(name, '{', 1, true) and name or '{' .. name .. '}'
end

---@param name string
---@param owner string
---@param count integer|string
---@return string
local function get_hold_key(name, owner, count)
  return to_hash_tag(name) .. ':' .. owner .. ':rwlock_timeout:' .. count
end

---Whether the store granted the name to this owner before it issued `token`. Then the store has
---ordered the two, and the entry, whose release may be in flight, does not block it. A take
---that comes late has the lower token, so it never displaces a holder.
---@param owner string
---@param token? string
---@return boolean
local function precedes(owner, token)
  local owner_prefix, owner_token = string.match(owner, '^(.*):[^:]*:(%d+)$')
  return token ~= nil and owner_prefix == prefix and tonumber(owner_token) < tonumber(token)
end

---@param name string
---@param matches fun(field: string, value: string): boolean
---@return string? field
local function find_field(name, matches)
  local cursor = '0'
  repeat
    local scan = call('HSCAN', name, cursor)
    local found = scan[2]
    for index = 1, #found, 2 do
      if matches(found[index], found[index + 1]) then return found[index] end
    end
    cursor = scan[1]
  until cursor == '0'
  return nil
end

---Whether anyone still reads. Readers whose hold keys have all expired are removed.
---@param name string
---@param token? string Readers that precede it do not count.
---@return boolean
local function has_reader(name, token)
  return nil ~= find_field(name, function(owner, value)
    local holds = tonumber(value)
    if not holds or precedes(owner, token) then return false end
    for count = 1, holds do
      if call('EXISTS', get_hold_key(name, owner, count)) == 1 then return true end
    end
    call('HDEL', name, owner)
    return false
  end)
end

---@param name string
---@param owner string
---@param millis integer|string
local function add_reader(name, owner, millis)
  -- First, so that a denied key leaves no hash without a TTL.
  call('SET', get_hold_key(name, owner, '1'), '1', 'PX', millis)
  call('HSET', name, 'mode', 'read', owner, '1')
end

---Makes a reader of a writer that precedes `token`. It may have downgraded, and if it has released,
---its release must still find an entry.
---@param name string
---@param token string
---@param ttl integer
---@return boolean
local function demote_writer(name, token, ttl)
  local field = find_field(name, function(it) return string.sub(it, -6) == ':write' end)
  local owner = string.sub(field or '', 1, -7)
  if not field or not precedes(owner, token) then return false end
  add_reader(name, owner, ttl + 1)
  call('HDEL', name, field)
  return true
end

---@param name string
---@param is_exclusive boolean
---@param token string
---@param yields boolean
---@return integer result
---@return integer millis The time left of the blocking entry, or of the readers to be joined.
local function check_name(name, is_exclusive, token, yields)
  local yield_key = 'hallpass_yield:' .. to_hash_tag(name)
  if call('EXISTS', name, yield_key) == 0 then return DONE, -1 end
  local ttl = call('PTTL', name)
  if ttl == -2 then
    if yields then return BUSY, call('PTTL', yield_key) end
    return DONE, -1
  end
  if ttl == -1 or not call_typed('HLEN', name) then return NOT_A_LOCK, 0 end
  local mode = call('HGET', name, 'mode')
  local is_read = mode == 'read' or mode == 'write' and demote_writer(name, token, ttl)
  if is_read and not (is_exclusive and has_reader(name, token)) then return DONE, ttl end
  return BUSY, ttl
end

---The store's tokens follow the clock, so no token that was issued is far ahead of it.
---@param name string
---@param min_token string
---@param is_stale boolean Whether higher tokens may exist that a lost counter would not show.
---@return number token
local function next_token(name, min_token, is_stale)
  if not updates_token_counter then return 0 end
  if is_stale then
    if not clock then
      local time = call('TIME')
      clock = time[1] .. string.format('%06d', time[2])
    end
    if tonumber(clock) > tonumber(min_token) then min_token = clock end
  end
  local key = 'redisson_lock_token:' .. to_hash_tag(name)
  local last = call_typed('SET', key, min_token, 'GET')
  if (tonumber(last) or 0) < tonumber(min_token) then return tonumber(min_token) or 0 end
  call('SET', key, last)
  return call('INCR', key)
end

---@param op any[] An operation name, PREFIX:SET:, whether the request has waited, and for each name whether
---it is exclusive and its token.
---@param key_offset integer How many of KEYS belong to earlier operations.
---@param count integer
local function take(op, key_offset, count)
  local has_longer_ttl = {}
  for index = 1, count do
    local result, millis =
      check_name(KEYS[key_offset + index], op[2 * index + 2], op[2 * index + 3], op[1] == 'take')
    if result ~= DONE then
      response[#response + 1], response[#response + 2], response[#response + 3] = result, index - 1, millis
      return
    end
    has_longer_ttl[index] = millis >= 0 and millis > tonumber(lease)
  end
  response[#response + 1] = DONE
  for index = 1, count do
    local name, token = KEYS[key_offset + index], op[2 * index + 3]
    response[#response + 1] = next_token(name, token, op[3])
    if op[2 * index + 2] then
      call('HSET', name, 'mode', 'write', op[2] .. token .. ':write', '1')
      call('PEXPIRE', name, lease)
    else
      add_reader(name, op[2] .. token, lease)
      if not has_longer_ttl[index] then call('PEXPIRE', name, lease) end
    end
  end
end

---@param channel string
---@param message string
---@return integer listeners
local function publish(channel, message)
  -- In a Cluster, Redisson's settings decide which kind it listens to.
  return call('PUBLISH', channel, message) + (in_cluster and call('SPUBLISH', channel, message) or 0)
end

---@param name string
---@param message string To the waiters of a read-write lock: 1 wakes them all, and 0 one.
local function delete_and_notify(name, message)
  call('DEL', name)
  local tag = to_hash_tag(name)
  local channel = 'redisson_lock__channel:' .. tag
  local listeners = publish(channel, '0') + publish('redisson_rwlock:' .. tag, message)
  local fair_waiter = call_typed('LINDEX', 'redisson_lock_queue:' .. tag, '0')
  if fair_waiter then listeners = listeners + publish(channel .. ':' .. fair_waiter, '0') end
  if listeners > 0 then call('SET', 'hallpass_yield:' .. tag, '1', 'PX', YIELD_MILLIS) end
end

---@param name string
local function admit_readers(name)
  call('HSET', name, 'mode', 'read')
  publish('redisson_rwlock:' .. to_hash_tag(name), '1')
end

---Each returns whether the owner's entry was there.
---@type table<string, fun(name: string, owner: string): boolean>
local handlers = {}

function handlers.renew(name, owner)
  local writes = call_typed('HEXISTS', name, owner .. ':write') == 1
  if not writes and call_typed('HEXISTS', name, owner) ~= 1 then return false end
  -- A full server rejects a script whose first write is a SET.
  call('PEXPIRE', name, lease, 'GT')
  if not writes then call('SET', get_hold_key(name, owner, '1'), '1', 'PX', lease) end
  return true
end

function handlers.share(name, owner)
  if call_typed('HEXISTS', name, owner .. ':write') ~= 1 then
    return call_typed('HEXISTS', name, owner) == 1
  end
  call('HDEL', name, owner .. ':write')
  add_reader(name, owner, lease)
  admit_readers(name)
  return true
end

function handlers.release(name, owner)
  if call_typed('HDEL', name, owner .. ':write') == 1 then
    if call('HLEN', name) > 1 and has_reader(name) then
      admit_readers(name)
    else
      delete_and_notify(name, '1')
    end
    return true
  end
  if call_typed('HDEL', name, owner) ~= 1 then return false end
  call('DEL', get_hold_key(name, owner, '1'))
  -- A reader also takes over the token of an upgrade that never got its entry.
  next_token(name, '0', true)
  if call('HGET', name, 'mode') == 'read' and not has_reader(name) then delete_and_notify(name, '0') end
  return true
end

local key_offset = 0
for _, op in ipairs(cmsgpack.unpack(ARGV[5])) do
  local handler, count = handlers[op[1]], math.floor((#op - 3) / 2)
  if handler then
    local result = DONE
    for index = 1, count do
      if not handler(KEYS[key_offset + index], op[2] .. op[2 * index + 3]) then result = MISSING end
    end
    response[#response + 1] = result
  else
    take(op, key_offset, count)
  end
  key_offset = key_offset + count
end
return response
