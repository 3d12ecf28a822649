"""SciPy, with functions that take traced values.

Write `from gradserve.scipy.stats import norm` in place of `from scipy.stats import norm`. Every
name and submodule of SciPy is here, and on plain arrays each gives SciPy's own result.
"""

from gradserve.tracing.mirror import mirror

try:
    mirror(__name__)
except ModuleNotFoundError as error:
    if error.name != "scipy":
        raise
    detail = "gradserve.scipy needs SciPy, which is not installed; run `pip install scipy`"
    raise ModuleNotFoundError(detail, name="scipy") from None
del mirror
