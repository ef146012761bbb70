"""Where Transformer Engine's scripts look for `initialize_ub`."""

from distfp8.module import base

__all__ = ["base"]
