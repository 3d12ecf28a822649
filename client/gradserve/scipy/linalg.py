"""`scipy.linalg`, with functions that can be traced."""

from gradserve.tracing.mirror import mirror

__getattr__ = mirror("scipy.linalg")
