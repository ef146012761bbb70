"""Attention's operands as bytes.

Q and K are INT8, which has twice E4M3's precision where the softmax is most sensitive. K first loses the middle of
each channel's range, which no softmax notices. V and the output's gradient are E4M3, and V first loses its mean, which
the output gets back. Each head has one step, from the tensor's own range. All are held as int8 tensors, with their
channels padded to 64 or 128.

A weight is its logit in fixed point, read as a float, which is within 4% of the exponential: E4M3 in the forward, and
FP32 in the backward. That rounds the weights and the scores' gradients to E5M2, whose range holds them under scales
that are known beforehand.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.kernels import native
from distfp8.kernels.attention.factors import (
    FACTOR_WIDTHS,
    RANGE_WIDTHS,
    WIDEST,
    Factors,
    backward_factors,
    forward_factors,
)
from distfp8.kernels.attention.task import Softmax
from distfp8.kernels.matrix import E4M3
from distfp8.kernels.rope import Turns

QUERY, KEY, VALUE, GRADIENT, OUTPUT = range(5)  # as `Role` in csrc/attention/api.h
Share = Callable[[Tensor], None]  # replaces values by their maximum over the ranks that split the sequence

_MEASURING_BLOCKS = 528  # about one wave; a constant, so that the means do not depend on the GPU
_NO_TURNS = (0, 0, 0, False)


class Side(NamedTuple):
    role: int
    x: Tensor
    real: Tensor | None = None  # marks the tokens that are no padding
    turns: Turns | None = None  # that queries or keys have yet to be given

    def wide(self) -> Tensor:
        return self.x.float() if self.turns is None else self.turns.applied(self.x)

    def for_kernels(self, dense: Tensor) -> tuple[Any, ...]:
        turns = _NO_TURNS if self.turns is None else self.turns.for_kernels()
        return self.role, native.heads(dense), native.address(self.real), turns


def can_turn(dtype: torch.dtype, width: int) -> bool:
    """Whether the quantizers can apply so many angles themselves."""
    return dtype in (torch.float16, torch.bfloat16) and width % 16 == 0


def width_of(channels: int) -> int:
    return 64 if channels <= 64 else WIDEST


def _step_and_centre(role: int, table: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    row = Factors.of(table[:: len(table) // heads])
    step = (row.query_step, row.key_step, row.value_step, row.gradient_step, row.output_step)[role]
    centres = {KEY: row.key_centre, VALUE: row.value_centre, OUTPUT: row.value_centre}
    return step, centres.get(role, torch.zeros_like(row.key_centre))


def measure_reference(side: Side) -> Tensor:
    """Only what the factors use, with -inf for the rest: Q has its amax as every channel's high, and K no moments."""
    wide = pad(side.wide(), (0, WIDEST - side.x.shape[3]))
    ranges = wide.new_full((wide.shape[2], sum(RANGE_WIDTHS)), -math.inf)
    real = (wide.new_ones(wide.shape[1], dtype=torch.bool) if side.real is None else side.real)[:, None, None]
    if side.role == QUERY:
        ranges[:, :WIDEST] = 0
        columns = [wide.abs().amax(3, keepdim=True).expand_as(wide)]
    elif side.role == KEY:
        columns = [wide, -wide]
    else:
        mean = (wide.masked_fill(~real, 0).sum((0, 1)) / (len(wide) * real.sum())).expand_as(wide)
        columns = [wide, -wide, mean, -mean, wide.square().sum(3, keepdim=True)]
    if wide.numel():
        found = torch.cat(columns, 3).nan_to_num_(math.inf, math.inf, -math.inf).masked_fill_(~real, -math.inf)
        ranges[:, : found.shape[3]].clamp_(min=found.amax((0, 1)))
    return ranges


def to_bytes_reference(side: Side, table: Tensor) -> Tensor:
    (role, x, real, _), width = side, width_of(side.x.shape[3])
    step, centre = _step_and_centre(role, table, x.shape[2])
    wide = (pad(side.wide(), (0, width - x.shape[3])) - centre[:, :width]) * step.reciprocal()
    wide = (wide if real is None else wide.masked_fill(~real[:, None, None], 0)).contiguous()
    if role in (QUERY, KEY):
        return wide.nan_to_num(-127).clamp(-127, 127).round().char()
    return wide.clamp(-448, 448).to(E4M3).view(torch.int8)


def _for_kernels(sides: list[Side]) -> tuple[list[Tensor], list[tuple[Any, ...]]]:
    """The tensors must outlive the launch."""
    dense = [native.with_dense_channels(side.x) for side in sides]
    return dense, list(map(Side.for_kernels, sides, dense))


def measure(sides: list[Side]) -> Tensor:
    """The `Ranges` of all their heads."""
    first, heads = sides[0].x, sum([side.x.shape[2] for side in sides])
    if not native.runs_kernels(first):
        return torch.cat([measure_reference(side) for side in sides])
    chunks, (_dense, described) = max(1, _MEASURING_BLOCKS // heads), _for_kernels(sides)
    ranges = first.new_empty((heads, sum(RANGE_WIDTHS)), dtype=torch.float32)
    partials = ranges.new_empty((2 * chunks, *ranges.shape))  # a block measures several heads
    native.kernels.measure_heads(described, chunks, partials.data_ptr(), ranges.data_ptr(), native.stream(first))
    return ranges


def to_bytes(sides: list[Side], table: Tensor) -> list[Tensor]:
    """Contiguous, with zeros for tokens that are not real. A step that is not finite keeps an overflow visible."""
    if not native.runs_kernels(sides[0].x):
        return [to_bytes_reference(side, table) for side in sides]
    (dense, described), width = _for_kernels(sides), width_of(sides[0].x.shape[3])
    outs = [x.new_empty((*x.shape[:3], width), dtype=torch.int8) for x in dense]
    addresses = [out.data_ptr() for out in outs]
    native.kernels.quantize_heads(described, table.data_ptr(), len(table), addresses, width, native.stream(table))
    return outs


def from_bytes(role: int, x: Tensor, table: Tensor, dtype: torch.dtype, channels: int) -> Tensor:
    """K stays centred."""
    step, centre = _step_and_centre(role, table, x.shape[2])
    values = (x if role in (QUERY, KEY) else x.view(E4M3))[..., :channels].float() * step
    return (values if role == KEY else values.add_(centre[:, :channels])).to(dtype)


def factors_of(ranges: Tensor, known: Tensor | None, key_heads: int, softmax: Softmax) -> Tensor:
    """The forward's table or, given that, the backward's."""
    if not native.runs_kernels(ranges):
        if known is None:
            return forward_factors(ranges, key_heads, softmax)
        return backward_factors(ranges, known, key_heads, softmax)
    heads = len(ranges) - (2 * key_heads if known is None else 0)
    table = ranges.new_empty((heads, sum(FACTOR_WIDTHS)))
    addresses = ranges.data_ptr(), native.address(known), table.data_ptr()
    native.kernels.derive_factors(*addresses, heads, key_heads, softmax.scale, softmax.dropout, native.stream(table))
    return table


def quantize_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    real: tuple[Tensor | None, Tensor | None],
    share: Share,
    softmax: Softmax,
    turns: Sequence[Turns | None] = (None,),
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three as bytes, and the table of their `Factors`. `real` and `turns` are for the queries and for the keys."""
    sides = [Side(QUERY, q, real[0], turns[0]), Side(KEY, k, real[1], turns[-1]), Side(VALUE, v, real[1])]
    share(ranges := measure(sides))
    table = factors_of(ranges, None, k.shape[2], softmax)
    q, k, v = to_bytes(sides, table)
    return q, k, v, table


def quantize_gradient(
    grad: Tensor, factors: Tensor, key_heads: int, real: Tensor | None, share: Share, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """Its bytes, and the backward's table."""
    sides = [Side(GRADIENT, grad, real)]
    share(ranges := measure(sides))
    table = factors_of(ranges, factors, key_heads, softmax)
    return to_bytes(sides, table)[0], table
