"""Where Transformer Engine's scripts look for `autocast` and the queries."""

from distfp8.quantization.queries import (
    get_default_recipe,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from distfp8.quantization.stack import autocast, fp8_autocast
from distfp8.quantization.stored import fp8_model_init, quantized_model_init

__all__ = [
    "autocast",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]
