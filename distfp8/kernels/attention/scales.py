"""The scales of attention's quantized operands: a table with a row for each query head.

This is the reference for csrc/attention/scales.cu.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.attention.task import Softmax

WIDEST = 128
BACKWARD_BITS = 15  # by which weights are raised before they are rounded

_TINY = 2.0**-126


class Ranges(NamedTuple):
    """The columns of a head's measurements. Ranks pool them by their maximum, and -inf stands for no token."""

    high: Tensor  # of each channel
    low: Tensor  # negated
    mean: Tensor
    negated_mean: Tensor
    square: Tensor  # the largest squared norm of a token

    @staticmethod
    def of(table: Tensor) -> "Ranges":
        return Ranges(*table.nan_to_num(posinf=math.inf, neginf=0).split(RANGE_WIDTHS, -1))

    def amax(self, centre: Tensor | float = 0) -> Tensor:
        return torch.maximum(self.high - centre, self.low + centre).amax(-1, keepdim=True)

    def longest(self, step: Tensor) -> Tensor:
        """In steps. The bounds always hold, and stand in where the squares have left FP32's range."""
        return (self.square.sqrt() / step).clamp(448, 448 * math.sqrt(WIDEST))


class HeadScales(NamedTuple):
    """The table's columns, as in csrc/attention/heads.cuh. A byte stands for `centre + step * byte`."""

    key_centre: Tensor
    value_centre: Tensor
    query_step: Tensor
    key_step: Tensor
    value_step: Tensor
    output_step: Tensor
    longest_value: Tensor  # bounds the distance of V's tokens from one point, in its steps
    score: Tensor  # from an integer score to a base-2 logit
    # The rest are the backward's.
    gradient_step: Tensor
    weight_gradient: Tensor  # from grad @ v.T, so that a raised weight times it fits E5M2
    expectation: Tensor  # likewise from grad . (out - value_centre)
    query_result: Tensor  # from sums of bytes to dq
    key_result: Tensor
    value_result: Tensor

    @staticmethod
    def of(table: Tensor) -> "HeadScales":
        return HeadScales(*table.split(SCALE_WIDTHS, -1))

    def table(self) -> Tensor:
        """From columns that broadcast to [key heads, query heads of each, ...]."""
        return torch.cat([column.expand(*self.query_step.shape[:2], -1) for column in self], -1).flatten(0, 1)


RANGE_WIDTHS, SCALE_WIDTHS = [WIDEST] * 4 + [1], [WIDEST] * 2 + [1] * 12


def forward_scales(ranges: Tensor, key_heads: int, softmax: Softmax) -> Tensor:
    """`ranges` has Q's heads, then K's and V's."""
    parts = ranges.split([len(ranges) - 2 * key_heads, key_heads, key_heads])
    q, k, v = (Ranges.of(part.unflatten(0, (key_heads, -1))) for part in parts)
    key_centre, value_centre = 0.5 * k.high - 0.5 * k.low, 0.5 * v.mean - 0.5 * v.negated_mean
    # Weights that dropout has thinned do not sum to 1, and so cannot bring a centre back. A slight one gains nothing,
    # and biases the rounding of 16-bit values.
    worthwhile = value_centre.isfinite() & (value_centre.abs() > torch.maximum(v.high, v.low) / 32)
    value_centre = torch.where(worthwhile & (not softmax.dropout), value_centre, 0)
    # A head far smaller than its neighbours would lose its scores' gradients to underflow.
    query_amax = torch.maximum(q.amax(), q.amax().amax(1, keepdim=True) / 8)
    # The backward takes the centre from a rounded output, so V's range must cover that rounding.
    value_amax = torch.maximum(v.amax(value_centre), v.amax() / 256)
    steps = [each.clamp(min=_TINY) for each in (query_amax / 127, k.amax(key_centre) / 127, value_amax / 448)]
    score = steps[0] * steps[1] * (softmax.scale * math.log2(math.e))
    output_step = torch.where(score.isfinite(), steps[2] / (1 - softmax.dropout), math.nan)  # shows an overflow
    # The kernels multiply integers. Rounding moves a logit by 2^-24 of its score, and the softmax is flat below these
    # bounds and one-hot above them.
    score = (score.nan_to_num(4).clamp(max=4) * 2**23).round().clamp(min=1) / 2**23
    known = [key_centre, value_centre, *steps, output_step, v.longest(steps[2]), score]
    return HeadScales(*known, *[torch.zeros_like(score)] * 6).table()


def backward_scales(ranges: Tensor, table: Tensor, key_heads: int, softmax: Softmax) -> Tensor:
    """A score's gradient is at most half the product of the two longest tokens. The heads that add to one dv share
    the gradient's step, and those that add to one dk bring their steps of Q with them."""
    known = HeadScales.of(table.unflatten(0, (key_heads, -1)))
    grad, kept = Ranges.of(ranges.unflatten(0, (key_heads, -1)).amax(1, keepdim=True)), 1 / (1 - softmax.dropout)
    step = (grad.amax() / 448).clamp(min=_TINY)
    raised = (2 * 57344 / kept / (grad.longest(step) * known.longest_value)).log2().floor().exp2()
    coarsest = known.query_step.amax(1, keepdim=True)
    own, unit = raised * (known.query_step / coarsest), step * known.value_step * softmax.scale
    lowered = own * 2.0**-BACKWARD_BITS
    return known._replace(
        gradient_step=step,
        weight_gradient=lowered * kept,
        expectation=lowered / known.value_step,
        query_result=unit / own * known.key_step,
        key_result=unit / raised * coarsest,
        value_result=step * (2.0**-BACKWARD_BITS * kept),
    ).table()
