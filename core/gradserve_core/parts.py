"""Cuts a tensor's bytes into the parts in which it travels, and by which it is checksummed."""

from typing import Any

# This is part of the protocol and of the stored format, so it must never change.
PART_BYTES = 8 * 2**20


def part_count(nbytes: int) -> int:
    return -(-nbytes // PART_BYTES)


def part_size(nbytes: int, number: int) -> int:
    return min(PART_BYTES, nbytes - number * PART_BYTES)


def part_of(array: Any, number: int) -> Any:
    """Returns a view of one part's bytes. The array is NumPy's or CuPy's, and in C order."""
    return array.reshape(-1).view("u1")[number * PART_BYTES : (number + 1) * PART_BYTES]
