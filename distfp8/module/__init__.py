"""Where Transformer Engine's scripts look for layers and `initialize_ub`."""

from distfp8.module import base
from distfp8.module.base import UserBufferQuantizationMode, destroy_ub, initialize_ub
from distfp8.module.grouped_linear import GroupedLinear
from distfp8.module.linear import LayerNormLinear, Linear
from distfp8.module.mlp import LayerNormMLP
from distfp8.module.norm import LayerNorm, RMSNorm

__all__ = [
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
