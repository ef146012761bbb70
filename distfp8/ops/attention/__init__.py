"""The attention primitive: query segments against key segments under a window, giving output and log-sum-exp.

Tensors are [batch, tokens, heads, channels] with any strides. Log-sum-exps are [batch, heads, tokens].
"""

from distfp8.ops.attention.backends import Choice
from distfp8.ops.attention.merge import Partial, accumulator_dtype
from distfp8.ops.attention.primitive import attend, attend_backward, choose_backend
from distfp8.ops.attention.task import CAUSAL, UNMASKED, Gradients, Packed, Segment, Softmax, Window

__all__ = [
    "CAUSAL",
    "UNMASKED",
    "Choice",
    "Gradients",
    "Packed",
    "Partial",
    "Segment",
    "Softmax",
    "Window",
    "accumulator_dtype",
    "attend",
    "attend_backward",
    "choose_backend",
]
