"""Turns a plain NumPy function into a graph, through NumPy's dispatch protocols and operators."""
