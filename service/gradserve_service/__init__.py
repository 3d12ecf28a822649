"""The HTTP service. Only the `gradserve` command and the routes are public."""

import os

# After a matrix product, OpenBLAS's idle threads spin for 2^26 cycles on the cores that the next
# kernel needs. This cuts that to 2^18. It must be set before NumPy is first imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
