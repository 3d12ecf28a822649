"""The code that the PyTorch, JAX and Paddle adapters share. It imports no framework."""
