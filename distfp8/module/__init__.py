"""Where Transformer Engine's scripts look for layers and `initialize_ub`."""

from distfp8.module import base
from distfp8.module.base import UserBufferQuantizationMode, destroy_ub, initialize_ub
from distfp8.module.grouped_linear import GroupedLinear
from distfp8.module.linear import LayerNormLinear, Linear
from distfp8.module.mlp import LayerNormMLP
from distfp8.module.norm import LayerNorm, RMSNorm
from distfp8.module.padding import Fp8Padding, Fp8Unpadding

__all__ = [
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "UserBufferQuantizationMode",
    "base",
    "destroy_ub",
    "initialize_ub",
]
