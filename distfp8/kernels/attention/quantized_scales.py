"""From the measurements of attention's operands to their scales: the reference for csrc/attention/scales.cu.

The scales are a table, [sequences, query heads, columns]. A sequence is a document of a batch entry, or else the entry.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.attention.quantized_tokens import FARTHEST
from distfp8.kernels.attention.task import LOG2_E, Softmax

WIDEST = 256
BACKWARD_BITS = 15  # by which weights are raised before they are rounded

_TINY = 2.0**-126
# In typical tokens: the amax beyond which a head has outliers, and the range that its shared step then covers.
_OUTLYING, _HEADROOM = 2.5, 1.75
_LEAST_SHARE = 1 / 64  # of the widest channel's reach, that the balance makes up for
_FINEST = 2.0 ** (2 - FARTHEST)  # of the shared step's range, against the largest token


class Ranges(NamedTuple):
    """The columns of a head's measurements. Ranks pool them by their maximum, and -inf stands for no token."""

    square: Tensor  # the largest squared norm of a token
    typical: Tensor  # this and the centres come from a sample of the tokens
    high: Tensor  # of each channel
    low: Tensor  # negated
    centre: Tensor
    negated_centre: Tensor

    @staticmethod
    def widths(channels: int) -> list[int]:
        return [1] * 2 + [channels] * 4

    @staticmethod
    def of(table: Tensor) -> "Ranges":
        return Ranges(*table.nan_to_num(posinf=math.inf, neginf=0).split(Ranges.widths(table.shape[-1] // 4), -1))

    def reach(self, centre: Tensor | float = 0) -> Tensor:
        return torch.maximum(self.high - centre, self.low + centre)

    def amax(self, centre: Tensor | float = 0) -> Tensor:
        return self.reach(centre).amax(-1, keepdim=True)

    def has_outliers(self, amax: Tensor) -> Tensor:
        return (self.typical > 0) & (amax > _OUTLYING * self.typical)

    def common_centre(self) -> Tensor:
        """Of all that lie between the ranks' centres, the nearest to 0."""
        return self.centre.clamp(max=0) - self.negated_centre.clamp(max=0)

    def narrowest_centre(self) -> Tensor:
        """The middle of each channel's range gives the finest step. It is passed over if outliers set it, or if it is
        further from the common centre than that is from 0, as it would then swamp small tokens."""
        common, middle = self.common_centre(), 0.5 * self.high - 0.5 * self.low
        near = (middle - common).abs().amax(-1, keepdim=True) <= common.abs().amax(-1, keepdim=True)
        return torch.where(near & (self.amax(middle) <= _OUTLYING * self.typical), middle, common)

    def shared_step(self, outliers: Tensor, amax: Tensor, largest: Tensor) -> Tensor:
        """For INT8. It covers `amax` unless that is an outlier's, and a token's own step can always cover `largest`."""
        covered = torch.where(outliers, _HEADROOM * self.typical, amax)
        return (covered.maximum(largest * _FINEST) / 127).clamp(min=_TINY)

    def longest(self, step: Tensor) -> Tensor:
        """In steps. The bounds always hold, and stand in where the squares have left FP32's range."""
        return (self.square.sqrt() / step).clamp(448, 448 * math.sqrt(WIDEST))


class HeadScales(NamedTuple):
    """The table's columns, as in csrc/attention/heads.cuh. A byte stands for `centre + step * byte`."""

    query_step: Tensor
    key_step: Tensor
    value_step: Tensor
    output_step: Tensor
    longest_value: Tensor  # bounds the distance of V's tokens from one point, in its steps
    score: Tensor  # from an integer score to a base-2 logit, under the shared steps
    fixed_score: Tensor  # the same as a multiple of 2^-23, which it already is unless the softmax is flat
    query_gain: Tensor  # a power of two, from shared steps to the E4M3 of the transposed planes
    key_gain: Tensor
    group_step: Tensor  # is 1 to 2 times the step of the transposed Q, in all heads of a group
    # The rest are the backward's.
    gradient_step: Tensor
    weight_gradient: Tensor  # from grad @ v.T, so that a raised weight times it fits E5M2
    expectation: Tensor  # likewise from grad . (out - value_centre)
    query_result: Tensor  # from sums of bytes to dq
    key_result: Tensor
    value_result: Tensor
    # These have the forward's channels.
    value_centre: Tensor
    key_centre: Tensor
    balance: Tensor  # by which Q is multiplied first, and K divided

    @staticmethod
    def widths(channels: int) -> list[int]:
        return [1] * 16 + [channels] * 3

    @staticmethod
    def of(table: Tensor) -> "HeadScales":
        return HeadScales(*table.split(HeadScales.widths((table.shape[-1] - 16) // 3), -1))

    def table(self) -> Tensor:
        """From columns that broadcast to [sequences, key heads, query heads of each, ...]."""
        return torch.cat([column.expand(*self.query_step.shape[:3], -1) for column in self], -1).flatten(1, 2)


def _whole_bits(x: Tensor) -> Tensor:
    """Rounds down to a power of two."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def _balance(queries: Tensor, keys: Tensor) -> Tensor:
    """From each channel's reach. A channel that is wide on one side alone then sets that side's step less."""
    shares = [(each / each.amax(-1, keepdim=True)).nan_to_num(1).clamp(min=_LEAST_SHARE) for each in (queries, keys)]
    return (shares[1] / shares[0]).sqrt()


def forward_scales(ranges: Tensor, key_heads: int, softmax: Softmax) -> Tensor:
    """`ranges` has Q's heads, then K's and V's."""
    parts = ranges.split([ranges.shape[1] - 2 * key_heads, key_heads, key_heads], 1)
    q, k, v = (Ranges.of(part.unflatten(1, (key_heads, -1))) for part in parts)
    key_centre, value_centre = k.narrowest_centre(), v.common_centre()
    query_outliers, key_outliers = q.has_outliers(q.amax()), k.has_outliers(k.amax(key_centre))
    balance = _balance(q.reach().amax(2, keepdim=True), k.reach(key_centre))
    balance = torch.where(query_outliers.any(2, keepdim=True) | key_outliers, 1, balance)
    query_amax, key_amax = (x.amax(-1, keepdim=True) for x in (q.reach() * balance, k.reach(key_centre) / balance))
    group_amax, key_amax = (x.clamp(min=448 * _TINY) for x in (query_amax.amax(2, keepdim=True), key_amax))
    query_step = q.shared_step(query_outliers, query_amax, group_amax)
    key_step = k.shared_step(key_outliers, key_amax, key_amax)
    # The backward takes the centre from a rounded output, so V's range must cover that rounding.
    value_step = (torch.maximum(v.amax(value_centre), v.amax() / 256) / 448).clamp(min=_TINY)
    # The kernels multiply integers, so Q's step moves to make this factor one of theirs.
    wanted = query_step * key_step * (softmax.scale * LOG2_E)
    fixed_score = (wanted.nan_to_num(4).clamp(max=4) * 2**23).ceil().clamp(min=1) / 2**23
    query_step = (query_step * (fixed_score / wanted).clamp(_FINEST, 2)).clamp(min=_TINY)
    score = fixed_score.minimum(2 * wanted)
    output_step = torch.where(wanted.isfinite(), value_step / (1 - softmax.dropout), math.nan)  # shows an overflow
    gains = _whole_bits(query_step / group_amax * 448), _whole_bits(key_step / key_amax * 448)
    known = [query_step, key_step, value_step, output_step, v.longest(value_step)]
    known += [
        score,
        fixed_score,
        *gains,
        group_amax / 224,
        *[torch.zeros_like(score)] * 6,
        value_centre,
        key_centre,
        balance,
    ]
    return HeadScales(*known).table()


def backward_scales(ranges: Tensor, table: Tensor, key_heads: int, softmax: Softmax) -> Tensor:
    """A score's gradient is at most half the product of the two longest tokens. The heads that add to one dv share
    the gradient's step, and those that add to one dk bring their steps of Q with them."""
    known = HeadScales.of(table.unflatten(1, (key_heads, -1)))
    grad, kept = Ranges.of(ranges.unflatten(1, (key_heads, -1)).amax(2, keepdim=True)), 1 / (1 - softmax.dropout)
    step = (grad.amax() / 448).clamp(min=_TINY)
    raised = (2 * 57344 / kept / (grad.longest(step) * known.longest_value)).log2().floor().exp2()
    own = raised * (known.query_step / known.query_gain / known.group_step)
    unit = step * known.value_step * softmax.scale
    lowered = own * 2.0**-BACKWARD_BITS
    return known._replace(
        gradient_step=step,
        weight_gradient=lowered * kept,
        expectation=lowered / known.value_step,
        query_result=unit / own * (known.key_step / known.key_gain),
        key_result=unit / raised * known.group_step,
        value_result=step * (2.0**-BACKWARD_BITS * kept),
    ).table()
