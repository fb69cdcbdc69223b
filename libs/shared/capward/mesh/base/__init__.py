"""Errors, time and small types. They import no other layer."""
