"""Where Transformer Engine's scripts look for `checkpoint`."""

from distfp8.distributed.recompute import checkpoint
from distfp8.distributed.rng import CudaRNGStatesTracker

__all__ = ["CudaRNGStatesTracker", "checkpoint"]
