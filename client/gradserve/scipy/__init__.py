"""SciPy, with functions that can be traced."""
