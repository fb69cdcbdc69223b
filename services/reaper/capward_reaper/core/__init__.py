"""The rules of Pod retention. Everything that does I/O is passed in."""
