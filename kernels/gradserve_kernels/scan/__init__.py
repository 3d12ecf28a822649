"""These kernels compute cumulative sums and products, and their gradients."""
