"""Where Transformer Engine's scripts look for the older names of `autocast` and `quantized_model_init`."""

from distfp8.quantization.stack import fp8_autocast
from distfp8.quantization.stored import fp8_model_init

__all__ = ["fp8_autocast", "fp8_model_init"]
