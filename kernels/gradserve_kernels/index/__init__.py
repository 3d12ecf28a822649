"""These kernels pick, place or order elements."""
