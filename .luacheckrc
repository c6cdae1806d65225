std = "lua51"
max_line_length = 110
read_globals = { "ARGV", "KEYS", "cmsgpack", "redis", "struct" }
files["**/main.lua"] = {
  read_globals = {
    "batch_module", "lease_module", "queue_module", "quorum_module", "operations_module", "inspect_module",
    "relayed",
  },
}
exclude_files = { "**/*.d.lua" }
