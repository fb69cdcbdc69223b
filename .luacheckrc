-- Redis runs Lua 5.1. script.py gives the modules their `require`.
std = "lua51"
read_globals = {"redis", "cmsgpack", "cjson", "ARGV"}
max_line_length = 100
