"""The state that the server keeps in memory: unnamed tensors, programs and receipts."""
