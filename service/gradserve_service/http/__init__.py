"""Connections, keys and errors, as HTTP has them."""
