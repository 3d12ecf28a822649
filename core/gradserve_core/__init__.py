"""What the client and the kernels must agree on: dtypes, operands and errors. Not public."""
