"""The commands that need only the client: `info`, `grad` and `compare`."""
