"""Cumulative sums and products, and their gradients."""
