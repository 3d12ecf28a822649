"""The HTTP service. Only the `gradserve` command and the routes are public."""

import os

# After a product OpenBLAS's threads would spin for 2^26 cycles, on the cores that the next kernel
# needs. It reads this power of two when NumPy is first imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
