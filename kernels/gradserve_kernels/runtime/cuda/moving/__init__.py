"""Copies and clears memory with a kernel, for launches that may be recorded in a CUDA graph.

A graph's own copy and clear nodes refer to the driver's records of the allocations, so launching
one crashes once its memory has been freed, even if the same address has been allocated again. A
kernel's node holds only the addresses.
"""
