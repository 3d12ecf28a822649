"""Finds the regions of a program: the parts that can each become one kernel over rows."""
