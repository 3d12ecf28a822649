"""The kernels that a graph needs beside the ops' gradients. Families are laid out like ops."""
