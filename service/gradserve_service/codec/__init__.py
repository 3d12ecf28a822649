"""Reads requests and writes replies, in msgpack and JSON."""
