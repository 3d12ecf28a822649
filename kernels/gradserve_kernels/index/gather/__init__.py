"""Picks elements from each row of a matrix, at int64 positions that are known to be in range."""
