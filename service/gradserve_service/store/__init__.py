"""The state that the server keeps between requests: resident tensors and receipts."""
