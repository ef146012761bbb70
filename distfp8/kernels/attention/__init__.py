"""The attention primitive: query segments against key segments under a window, giving output and log-sum-exp.

Tensors are [batch, tokens, heads, head_dim] with any strides. Log-sum-exps are [batch, heads, tokens].
"""

from distfp8.kernels.attention.backends import Choice
from distfp8.kernels.attention.merge import Partial, accumulator_dtype, added, partial_dtype
from distfp8.kernels.attention.primitive import (
    Sums,
    attend,
    attend_backward,
    attend_backward_onto,
    attend_onto,
    choose_backend,
    completed,
)
from distfp8.kernels.attention.rows import Rows
from distfp8.kernels.attention.score_mod import BoundScoreMod
from distfp8.kernels.attention.segments import Segments
from distfp8.kernels.attention.task import CAUSAL, UNMASKED, Gradients, Packed, Quantized, Segment, Softmax, Window

__all__ = [
    "CAUSAL",
    "UNMASKED",
    "BoundScoreMod",
    "Choice",
    "Gradients",
    "Packed",
    "Partial",
    "Quantized",
    "Rows",
    "Segment",
    "Segments",
    "Softmax",
    "Sums",
    "Window",
    "accumulator_dtype",
    "added",
    "attend",
    "attend_backward",
    "attend_backward_onto",
    "attend_onto",
    "choose_backend",
    "completed",
    "partial_dtype",
]
