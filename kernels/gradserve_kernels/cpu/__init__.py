"""What CPU kernels share: number formats and threads."""
