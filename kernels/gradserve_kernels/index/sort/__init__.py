"""Finds the order that sorts each row of a matrix: ascending, stable, and with NaN last."""

# A GPU sorts rows up to this length in shared memory. It is kernel.cu's TILE.
TILE = 2048
# One call to CuPy sorts this many elements at most, which takes about a millisecond on an H100.
LARGEST_PIECE = 1 << 23
# This is in the units of `Job.work`. It is low because NumPy sorts an ordered row in one pass.
WORK_PER_ELEMENT = 8


def scratch_bytes(rows: int, length: int) -> int:
    """Returns what a GPU needs for rows of that length."""
    if length <= TILE:
        return 0
    # CuPy sorts rows as (row, value) pairs with their positions, and merges through a second copy.
    # A row of several pieces has its keys, two more copies of those, and one of its order.
    return 72 * min(rows * length, LARGEST_PIECE) + 32 * length * (length > LARGEST_PIECE)
