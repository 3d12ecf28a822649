"""These kernels compute reductions and norms, and their gradients."""
