"""Reductions and norms, and their gradients."""
