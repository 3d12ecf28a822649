"""Picks rows of a table: `out[o, b, j] = x[o, b, indices[b, j]]`.

x has the shape (outer, batch, rows, inner) and any dtype. The indices are int64, and in range.
"""
