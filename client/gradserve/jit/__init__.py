"""`client.jit`: functions that are traced once, and that the server holds compiled."""
