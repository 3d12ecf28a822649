"""Turns a region into a kernel, by way of the code that one of its threads runs.

A *team* of threads shares each row, and a *block* of threads takes a *tile* of rows at a time. On
the CPU, a block's threads are the lanes of a vector.
"""
