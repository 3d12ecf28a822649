"""Named tensors: their files in the data folder, their owners, and their copies on the device."""
