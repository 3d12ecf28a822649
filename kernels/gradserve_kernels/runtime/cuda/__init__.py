"""The CUDA kernels share these modules.

`gpu`, `runtime`, `reduce` and `staging` need a GPU; the modules that plan launches do not.
"""
