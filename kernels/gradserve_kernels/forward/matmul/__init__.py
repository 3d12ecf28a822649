"""Products of stacks of matrices, by BLAS: (stack, m, k) times (stack, k, n), with k above 0."""
