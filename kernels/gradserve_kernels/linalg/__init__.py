"""These kernels do linear algebra."""
