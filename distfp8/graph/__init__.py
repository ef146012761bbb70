"""CUDA graphs of modules."""
