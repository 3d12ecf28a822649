"""What CUDA kernels share. `gpu`, `runtime` and `reduce` need a GPU; the planning does not."""
