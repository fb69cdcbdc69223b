-- What Python passed to this run: a `Request` of operations.py.

return cmsgpack.unpack(ARGV[1])
