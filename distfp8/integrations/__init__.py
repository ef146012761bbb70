"""Launching, and working with the rest of PyTorch."""
