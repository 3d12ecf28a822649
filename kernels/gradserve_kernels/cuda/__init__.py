"""What CUDA kernels share: headers, launch planning, compilation. Only `runtime` needs a GPU."""
