"""Kernels that pick, place or order elements."""
