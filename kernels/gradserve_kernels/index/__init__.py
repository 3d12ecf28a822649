"""Kernels that pick, place and order elements."""

import numpy as np

# The kernels that compare or add have only these dtypes. Callers widen the others.
WIDE_DTYPES = (np.dtype("f4"), np.dtype("f8"), np.dtype("i8"))
