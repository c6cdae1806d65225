---@meta
-- What Redis gives a script, and the modules that the other files become. For the type checker only.

---@type string[], string[]
ARGV, KEYS = {}, {}

---@type string?
relayed = nil

---@class RedisApi
---@field REDIS_VERSION_NUM integer?
---@field call fun(command: string, ...: string|number): any
---@field pcall fun(command: string, ...: string|number): any
---@field acl_check_cmd fun(command: string, ...: string): boolean
---@field error_reply fun(text: string): table
redis = {}

---@class StructApi
---@field pack fun(format: string, ...: string|number): string
---@field size fun(format: string): integer
---@field unpack fun(format: string, bytes: string, from?: integer): ...: any
struct = {}

---@class MessagePackApi
---@field pack fun(...: any): string
---@field unpack fun(bytes: string): ...: any
cmsgpack = {}

---@type fun(context: Call): Queues
queue_module = nil
---@type fun(...): Operations
operations_module = nil
---@type fun(...): any[]
batch_module = nil
---@type fun(...): Quorum
quorum_module = nil
---@type fun(context: Call, ...: function): Leases
lease_module = nil
---@type fun(context: Call, queues: Queues, check_quorum: function): fun(...): any[]
inspect_module = nil
