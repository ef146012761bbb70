"""Where Transformer Engine's scripts look for `checkpoint`."""

from distfp8.integrations.checkpoint import checkpoint
from distfp8.layers.rng import CudaRNGStatesTracker

__all__ = ["CudaRNGStatesTracker", "checkpoint"]
