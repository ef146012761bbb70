"""Quantizes attention's operands.

Q and K are INT8, which has twice E4M3's precision where the softmax is most sensitive. K first loses the middle of
each channel's range, which no softmax notices. V and the output's gradient are E4M3, and V first loses its mean, which
the output gets back. Each head has one step, from the tensor's own range. All are held as int8 tensors, with their
channels padded to 64 or 128.

A weight is its logit in fixed point, read as a float, which is within 4% of the exponential: E4M3 in the forward, and
FP32 in the backward. That rounds the weights and the scores' gradients to E5M2, whose range holds them under scales
that are known beforehand.

The scales are a table with a row for each query head. Their functions are the reference for csrc/attention/scales.cu.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.kernels import native
from distfp8.kernels.attention.operands import with_dense_channels
from distfp8.kernels.attention.task import Softmax
from distfp8.kernels.matrix import E4M3
from distfp8.kernels.rope import RopeTable
from userbuffers import plan

WIDEST = 128
BACKWARD_BITS = 15  # by which weights are raised before they are rounded

_TINY = 2.0**-126

QUERY, KEY, VALUE, GRADIENT, OUTPUT = range(5)  # as `Role` in csrc/attention/api.h
Share = Callable[[Tensor], None]  # replaces values by their maximum over the ranks that split the sequence

_MEASURING_BLOCKS = 528  # about one wave; a constant, so that the means do not depend on the GPU
_NO_ROPE = (0, 0, 0, False)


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


class AttentionOperand(NamedTuple):
    role: int
    x: Tensor
    real: Tensor | None = None  # marks the tokens that are no padding
    rope: RopeTable | None = None  # that queries or keys have yet to be given

    def values(self) -> Tensor:
        return self.x.float() if self.rope is None else self.rope.applied(self.x)

    def for_kernels(self, dense: Tensor) -> tuple[Any, ...]:
        rope = _NO_ROPE if self.rope is None else self.rope.for_kernels()
        return self.role, native.heads(dense), native.address(self.real), rope


def can_rotate(dtype: torch.dtype, width: int) -> bool:
    """Whether the quantizers can apply so many angles themselves."""
    return dtype in (torch.float16, torch.bfloat16) and width % 16 == 0


def width_of(head_dim: int) -> int:
    return 64 if head_dim <= 64 else WIDEST


def _step_and_centre(role: int, table: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    row = HeadScales.of(table[:: len(table) // heads])
    step = (row.query_step, row.key_step, row.value_step, row.gradient_step, row.output_step)[role]
    centres = {KEY: row.key_centre, VALUE: row.value_centre, OUTPUT: row.value_centre}
    return step, centres.get(role, torch.zeros_like(row.key_centre))


def measure_reference(operand: AttentionOperand) -> Tensor:
    """Only what the scales use, with -inf for the rest: Q has its amax as every channel's high, and K no moments."""
    values = pad(operand.values(), (0, WIDEST - operand.x.shape[3]))
    ranges = values.new_full((values.shape[2], sum(RANGE_WIDTHS)), -math.inf)
    real = (values.new_ones(values.shape[1], dtype=torch.bool) if operand.real is None else operand.real)[:, None, None]
    if operand.role == QUERY:
        ranges[:, :WIDEST] = 0
        columns = [values.abs().amax(3, keepdim=True).expand_as(values)]
    elif operand.role == KEY:
        columns = [values, -values]
    else:
        mean = (values.masked_fill(~real, 0).sum((0, 1)) / (len(values) * real.sum())).expand_as(values)
        columns = [values, -values, mean, -mean, values.square().sum(3, keepdim=True)]
    if values.numel():
        found = torch.cat(columns, 3).nan_to_num_(math.inf, math.inf, -math.inf).masked_fill_(~real, -math.inf)
        ranges[:, : found.shape[3]].clamp_(min=found.amax((0, 1)))
    return ranges


def quantize_heads_reference(operand: AttentionOperand, table: Tensor) -> Tensor:
    (role, x, real, _), width = operand, width_of(operand.x.shape[3])
    step, centre = _step_and_centre(role, table, x.shape[2])
    values = (pad(operand.values(), (0, width - x.shape[3])) - centre[:, :width]) * step.reciprocal()
    values = (values if real is None else values.masked_fill(~real[:, None, None], 0)).contiguous()
    if role in (QUERY, KEY):
        return values.nan_to_num(-127).clamp(-127, 127).round().char()
    return values.clamp(-448, 448).to(E4M3).view(torch.int8)


def _for_kernels(operands: list[AttentionOperand]) -> tuple[list[Tensor], list[tuple[Any, ...]]]:
    """The tensors must outlive the launch."""
    dense = [with_dense_channels(operand.x) for operand in operands]
    return dense, list(map(AttentionOperand.for_kernels, operands, dense))


def measure(operands: list[AttentionOperand]) -> Tensor:
    """The `Ranges` of all their heads."""
    first, heads = operands[0].x, sum([operand.x.shape[2] for operand in operands])
    empty = partial(first.new_empty, (heads, sum(RANGE_WIDTHS)), dtype=torch.float32)
    if not native.runs_kernels(first):
        return plan.produce(empty, lambda *each: torch.cat(list(map(measure_reference, each))), *operands)
    chunks, (_dense, described), ranges = max(1, _MEASURING_BLOCKS // heads), _for_kernels(operands), empty()
    partials = ranges.new_empty((2 * chunks, *ranges.shape))  # a block measures several heads
    native.kernels.measure_heads(described, chunks, partials.data_ptr(), ranges.data_ptr(), native.stream(first))
    return ranges


def empty_quantized(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:3], width_of(x.shape[3])), dtype=torch.int8)


def quantize_heads(operands: list[AttentionOperand], table: Tensor) -> list[Tensor]:
    """Contiguous, with zeros for tokens that are not real. A step that is not finite keeps an overflow visible."""
    if not native.runs_kernels(operands[0].x):
        return [plan.produce(partial(empty_quantized, o.x), quantize_heads_reference, o, table) for o in operands]
    dense, described = _for_kernels(operands)
    outs = list(map(empty_quantized, dense))
    addresses, width = [out.data_ptr() for out in outs], outs[0].shape[3]
    native.kernels.quantize_heads(described, table.data_ptr(), len(table), addresses, width, native.stream(table))
    return outs


def dequantize_heads(role: int, x: Tensor, table: Tensor, dtype: torch.dtype, head_dim: int) -> Tensor:
    """K stays centred."""

    def reference(x: Tensor, table: Tensor) -> Tensor:
        step, centre = _step_and_centre(role, table, x.shape[2])
        values = (x if role in (QUERY, KEY) else x.view(E4M3))[..., :head_dim].float() * step
        return (values if role == KEY else values.add_(centre[:, :head_dim])).to(dtype)

    return plan.produce(partial(x.new_empty, (*x.shape[:3], head_dim), dtype=dtype), reference, x, table)


def scales_of(ranges: Tensor, known: Tensor | None, key_heads: int, softmax: Softmax) -> Tensor:
    """The forward's table or, given that, the backward's."""
    heads = len(ranges) - (2 * key_heads if known is None else 0)
    empty = partial(ranges.new_empty, (heads, sum(SCALE_WIDTHS)))
    if not native.runs_kernels(ranges):
        if known is None:
            return plan.produce(empty, forward_scales, ranges, key_heads, softmax)
        return plan.produce(empty, backward_scales, ranges, known, key_heads, softmax)
    addresses = ranges.data_ptr(), native.address(known), (table := empty()).data_ptr()
    native.kernels.derive_scales(*addresses, heads, key_heads, softmax.scale, softmax.dropout, native.stream(table))
    return table


def quantize_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    real: tuple[Tensor | None, Tensor | None],
    share: Share,
    softmax: Softmax,
    rope: Sequence[RopeTable | None] = (None,),
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three quantized, and the table of their `HeadScales`. `real` and `rope` are for queries and for keys."""
    operands = list(map(AttentionOperand, (QUERY, KEY, VALUE), (q, k, v), (*real, real[1]), (rope[0], rope[-1], None)))
    share(ranges := measure(operands))
    table = scales_of(ranges, None, k.shape[2], softmax)
    q, k, v = quantize_heads(operands, table)
    return q, k, v, table


def quantize_gradient(
    grad: Tensor, scales: Tensor, key_heads: int, real: Tensor | None, share: Share, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """It quantized, and the backward's table."""
    operands = [AttentionOperand(GRADIENT, grad, real)]
    share(ranges := measure(operands))
    table = scales_of(ranges, scales, key_heads, softmax)
    return quantize_heads(operands, table)[0], table
