"""NumPy, for programs that make arrays of traced values or write such values into arrays.

Write `import gradserve.numpy as np` in place of `import numpy as np`. Every name and submodule of
NumPy is here, and outside a traced function each gives NumPy's own result.
"""

from typing import TYPE_CHECKING

from gradserve.tracing.mirror import mirror

if TYPE_CHECKING:
    from numpy import *  # noqa: F403

mirror(__name__)
del TYPE_CHECKING, mirror
