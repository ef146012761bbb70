"""Where Transformer Engine's scripts look for the older names of `autocast` and `quantized_model_init`."""

from distfp8.layers.stored import fp8_model_init
from distfp8.scaling.autocast import fp8_autocast

__all__ = ["fp8_autocast", "fp8_model_init"]
