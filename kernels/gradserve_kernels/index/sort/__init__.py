"""Finds the order that sorts each row of a matrix: ascending, stable, and with NaN last."""

# CuPy sorts rows as (row, value) pairs with their positions, and merges through a second copy.
SCRATCH_PER_ELEMENT = 64
# This is in the units of `Job.work`. It is low because NumPy sorts an ordered row in one pass.
WORK_PER_ELEMENT = 8
