"""Shares out memory, threads and the device among requests."""
