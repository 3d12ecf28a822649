"""Finds the positions of the k largest or smallest elements of each row, without sorting the row.

NaN counts as the largest, and of equals the first are taken. The spec says whether the largest are
wanted. Up to FEW positions come in order, the best first. More come in no particular order.
"""

FEW = 16
