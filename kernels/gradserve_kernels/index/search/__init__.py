"""Finds where each value of a row would go in the same row of a sorted table, with NaN last.

The spec says whether a value goes to the right of the entries that equal it.
"""
