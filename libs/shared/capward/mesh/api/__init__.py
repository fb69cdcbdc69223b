"""Typed commands and events, in a module for each service that answers them."""
