"""What the PyTorch, JAX and Paddle adapters share. It imports none of them."""
