"""What every kernel family uses to run on the CPU or on a GPU."""
