-- Lists the ACL rules that this user lacks for redisson=true. KEYS[1] is the namespace's key, which
-- the user may use, so that a denial is for the command.

local key, in_cluster = KEYS[1], ARGV[1] == '1'
local channel = key .. ':0'
local missing = {}

---@param rule string
---@param ... string
local function require_rule(rule, ...)
  local exists, allowed = pcall(redis.acl_check_cmd, ...)
  if exists and not allowed then missing[#missing + 1] = rule end
end

require_rule('+del', 'del', key)
require_rule('+set', 'set', key, 'v')
require_rule('+incr', 'incr', key)
require_rule('+pttl', 'pttl', key)
require_rule('+pexpire', 'pexpire', key, '1')
require_rule('+hexists', 'hexists', key, 'f')
require_rule('+lindex', 'lindex', key, '0')
require_rule('+publish', 'publish', channel, 'm')
require_rule('+subscribe', 'subscribe', channel)
require_rule('+unsubscribe', 'unsubscribe', channel)
if in_cluster then require_rule('+sunsubscribe', 'sunsubscribe', channel) end
require_rule('~redisson_*', 'exists', 'redisson_lock_queue:{name}')
require_rule('~hallpass_yield:*', 'exists', 'hallpass_yield:{name}')
require_rule('&redisson_*', in_cluster and 'spublish' or 'publish', 'redisson_rwlock:{name}', 'm')
return missing
