"""This package has what every kernel family needs to run on the CPU or on a GPU."""
