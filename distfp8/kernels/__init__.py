"""One file per operation: its PyTorch reference, and its kernel or library call."""
