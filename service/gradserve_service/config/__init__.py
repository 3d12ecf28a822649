"""The settings that an operator can change, and how they are read."""
