"""Quantizes attention's operands.

Q and K are INT8, which has twice E4M3's precision where the softmax is most sensitive. K first loses its centre, which
no plain softmax notices. Most of a head's tokens share one step, and `quantized_tokens` has the others. V and the
output's gradient are E4M3, whose range needs only a step for each head. V first loses its centre too, which the output
gets back. All are held as int8 tensors, with their channels padded to 64 or 128.

A weight is its logit in fixed point, read as a float, which is within 4% of the exponential: E4M3 in the forward, and
FP32 in the backward. That rounds the weights and the scores' gradients to E5M2, whose range holds them under scales
that are known beforehand: see `quantized_scales`.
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
from distfp8.kernels.attention.quantized_scales import (
    RANGE_WIDTHS,
    SCALE_WIDTHS,
    WIDEST,
    HeadScales,
    Ranges,
    backward_scales,
    forward_scales,
)
from distfp8.kernels.attention.quantized_tokens import centre_and_typical, from_integers, sample, to_integers
from distfp8.kernels.attention.task import Softmax
from distfp8.kernels.matrix import E4M3
from distfp8.kernels.rope import RopeTable
from userbuffers import plan

QUERY, KEY, VALUE, GRADIENT, OUTPUT = range(5)  # as `Role` in csrc/attention/api.h
Share = Callable[[Tensor], None]  # replaces values by their maximum over the ranks that split the sequence

_MEASURING_BLOCKS = 528  # about one wave
_NO_ROPE = (0, 0, 0, False)


class AttentionOperand(NamedTuple):
    role: int
    x: Tensor
    real: Tensor | None = None  # marks the tokens that are no padding
    rope: RopeTable | None = None  # that queries or keys have yet to be given
    centred: bool = False  # whether keys or values may lose a centre

    def values(self) -> Tensor:
        return self.x.float() if self.rope is None else self.rope.applied(self.x)

    def for_kernels(self, dense: Tensor) -> tuple[Any, ...]:
        rope = _NO_ROPE if self.rope is None else self.rope.for_kernels()
        return self.role, native.heads(dense), native.address(self.real), rope, self.centred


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
    """Only what the scales use, with -inf for the rest. Q has its amax as every channel's high."""
    values = pad(operand.values(), (0, WIDEST - operand.x.shape[3]))
    table = values.new_full((values.shape[2], sum(RANGE_WIDTHS)), -math.inf)
    ranges = Ranges(*table.split(RANGE_WIDTHS, 1))
    real = values.new_ones(values.shape[1], dtype=torch.bool) if operand.real is None else operand.real
    if operand.role == QUERY:
        ranges.high.zero_()
        columns = [values.abs().amax(3, keepdim=True)]
    else:
        columns = [values, -values, *([] if operand.role == KEY else [values.square().sum(3, keepdim=True)])]
    if not values.numel():
        return table
    for found, column in zip(ranges, columns):
        column = column.nan_to_num(math.inf, math.inf, -math.inf).masked_fill_(~real[:, None, None], -math.inf)
        found.clamp_(min=column.amax((0, 1)))
    if operand.role != GRADIENT:
        # A slight centre would cost V more than it gains: the tokens that draw most attention have values near 0.
        centre, typical = centre_and_typical(sample(values, real), operand.centred, slight=operand.role == KEY)
        ranges.centre.copy_(centre)
        ranges.negated_centre.copy_(torch.where(centre == -math.inf, centre, -centre))
        ranges.typical.copy_(typical)
    return table


def quantize_heads_reference(operand: AttentionOperand, table: Tensor) -> Tensor:
    (role, x, real, *_), width = operand, width_of(operand.x.shape[3])
    step, centre = _step_and_centre(role, table, x.shape[2])
    values = (pad(operand.values(), (0, width - x.shape[3])) - centre[:, :width]) * step.reciprocal()
    values = (values if real is None else values.masked_fill(~real[:, None, None], 0)).contiguous()
    return to_integers(values) if role in (QUERY, KEY) else values.clamp(-448, 448).to(E4M3).view(torch.int8)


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
        values = (from_integers(x) if role in (QUERY, KEY) else x.view(E4M3).float())[..., :head_dim] * step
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
    sinks: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three quantized, and the table of their `HeadScales`. `real` and `rope` are for queries and for keys."""
    # A sink's logit does not move with the keys' centre. Weights that a sink or dropout has thinned do not sum to 1,
    # and so cannot bring the values' back.
    operands = [
        AttentionOperand(QUERY, q, real[0], rope[0]),
        AttentionOperand(KEY, k, real[1], rope[-1], centred=not sinks),
        AttentionOperand(VALUE, v, real[1], centred=not (sinks or softmax.dropout)),
    ]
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
