"""Quantizes attention's operands.

Q and K are INT8, which has twice E4M3's precision where the softmax is most sensitive. K first loses its centre, which
no plain softmax notices, and the two share out each channel's range. Most of a head's tokens share one step, and
`quantized_tokens` has the others. V and the output's gradient are E4M3, whose range needs only a step for each head. V
first loses its centre too, which the output gets back. All are held as int8 tensors, padded to `widths_of`.

Each sequence has centres and steps of its own, so no document or batch entry sets the precision of another.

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
from distfp8.kernels.attention.operands import locate, with_dense_channels
from distfp8.kernels.attention.quantized_scales import WIDEST, HeadScales, Ranges, backward_scales, forward_scales
from distfp8.kernels.attention.quantized_tokens import centre_and_typical, from_integers, sample, to_integers
from distfp8.kernels.attention.task import Softmax, Task
from distfp8.kernels.matrix import E4M3
from distfp8.kernels.rope import RopeTable
from userbuffers import plan

QUERY, KEY, VALUE, GRADIENT, OUTPUT = range(5)  # as `Role` in csrc/attention/api.h
Share = Callable[[Tensor], None]  # replaces values by their maximum over the ranks that split the sequence

_NO_ROPE, _NO_TABLE = (0, 0, 0, False), (0,) * 5


class Tokens(NamedTuple):
    """Those of each batch entry, on the side of the queries or of the keys."""

    bounds: Tensor | None = None  # dense int32, of its documents. Tokens after the last are padding
    real: Tensor | None = None  # marks the others that are no padding

    @property
    def documents(self) -> int:
        return 0 if self.bounds is None else len(self.bounds) - 1

    def for_kernels(self) -> tuple[int, int]:
        return native.address(self.bounds), self.documents

    def present(self, x: Tensor) -> Tensor:
        real = x.new_ones(x.shape[1], dtype=torch.bool) if self.real is None else self.real
        return real if self.bounds is None else real & (torch.arange(len(real), device=x.device) < self.bounds[-1])

    def scales(self, table: Tensor, x: Tensor) -> HeadScales:
        """Columns that broadcast to `x`."""
        rows = table[:, :: table.shape[1] // x.shape[2]].unflatten(0, (len(x), max(1, self.documents)))
        return HeadScales.of(rows if self.bounds is None else rows[:, locate(self.bounds, x.shape[1])[0]])


class AttentionOperand(NamedTuple):
    role: int
    x: Tensor
    width: int  # in bytes, of a quantized head
    tokens: Tokens = Tokens()
    rope: RopeTable | None = None  # that queries or keys have yet to be given
    centred: bool = False  # whether keys or values may lose a centre

    def values(self, channels: int) -> Tensor:
        values = self.x.float() if self.rope is None else self.rope.applied(self.x)
        return pad(values, (0, channels - values.shape[3]))

    def empty_quantized(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:3], self.width), dtype=torch.int8)

    def for_kernels(self, out: Tensor | None = None) -> tuple[Any, ...]:
        rope, tokens = _NO_ROPE if self.rope is None else self.rope.for_kernels(), self.tokens
        described = self.role, native.heads(self.x), tokens.for_kernels(), native.address(tokens.real), rope
        return *described, self.centred, native.address(out), self.width


def table_for_kernels(table: Tensor) -> tuple[int, ...]:
    return table.data_ptr(), table.stride(0), *table.shape


def tokens_of(task: Task) -> tuple[Tokens, Tokens]:
    """The queries and the keys of a backend's call."""
    if task.packed is None or len(task.packed.cu_keys) == 1:
        return Tokens(), Tokens()
    return Tokens(task.packed.cu_queries.contiguous()), Tokens(task.packed.cu_keys.contiguous())


def can_rotate(dtype: torch.dtype, width: int) -> bool:
    """Whether the quantizers can apply so many angles themselves."""
    return dtype in (torch.float16, torch.bfloat16) and width % 16 == 0


def widths_of(key_channels: int, value_channels: int) -> tuple[int, int]:
    """Of quantized Q and K, and of the others: the narrowest that the kernels have."""
    shapes = (64, 64), (128, 128), (192, 128), (WIDEST, WIDEST)
    return next(each for each in shapes if key_channels <= each[0] and value_channels <= each[1])


def _step_and_centre(role: int, scales: HeadScales) -> tuple[Tensor, Tensor]:
    """Of each channel, or of all."""
    balanced = scales.query_step / scales.balance, scales.key_step * scales.balance
    step = (*balanced, scales.value_step, scales.gradient_step, scales.output_step)[role]
    centres = {KEY: scales.key_centre, VALUE: scales.value_centre, OUTPUT: scales.value_centre}
    return step, centres.get(role, torch.zeros_like(step))


def measure_reference(operand: AttentionOperand, channels: int) -> Tensor:
    """Only what the scales use, with -inf for the rest."""
    role, values, (bounds, _) = operand.role, operand.values(channels), operand.tokens
    (batch, tokens, heads, _), real = values.shape, operand.tokens.present(values)
    bounds = torch.tensor([0, tokens], device=values.device) if bounds is None else bounds
    table = values.new_full((batch, len(bounds) - 1, heads, sum(Ranges.widths(channels))), -math.inf)
    if not values.numel():
        return table.flatten(0, 1)
    ranges, document = Ranges(*table.split(Ranges.widths(channels), 3)), locate(bounds, tokens)[0][:, None, None]
    columns = [(ranges.high, values), (ranges.low, -values)]
    columns += [] if role in (QUERY, KEY) else [(ranges.square, values.square().sum(3, keepdim=True))]
    for found, column in columns:
        column = column.nan_to_num(math.inf, math.inf, -math.inf).masked_fill_(~real[:, None, None], -math.inf)
        found.scatter_reduce_(1, document.expand_as(column), column, "amax")
    if role != GRADIENT:
        # A slight centre would cost V more than it gains: the tokens that draw most attention have values near 0.
        centre, typical = centre_and_typical(sample(values, real, bounds), operand.centred, slight=role == KEY)
        sampled = typical, centre, torch.where(centre == -math.inf, centre, -centre)
        for found, column in zip((ranges.typical, ranges.centre, ranges.negated_centre), sampled):
            found.copy_(column.view(found.shape))
    return table.flatten(0, 1)


def quantize_heads_reference(operand: AttentionOperand, table: Tensor) -> Tensor:
    role, x, width, tokens, *_ = operand
    step, centre = _step_and_centre(role, tokens.scales(table, x))
    values = (operand.values(width) - centre[..., :width]) * step[..., :width].reciprocal()
    values = values.masked_fill_(~tokens.present(x)[:, None, None], 0).contiguous()
    return to_integers(values) if role in (QUERY, KEY) else values.clamp(-448, 448).to(E4M3).view(torch.int8)


def _readable(operands: list[AttentionOperand]) -> list[AttentionOperand]:
    return [operand._replace(x=with_dense_channels(operand.x)) for operand in operands]


def _measure_each(channels: int, *operands: AttentionOperand) -> Tensor:
    return torch.cat([measure_reference(operand, channels) for operand in operands], 1)


def measure(operands: list[AttentionOperand]) -> Tensor:
    """The `Ranges` of all their heads, in each sequence."""
    (_, first, width, tokens, *_), heads = operands[0], sum([operand.x.shape[2] for operand in operands])
    channels = WIDEST if width > 128 else 128  # as many as a token's threads hold
    shape = first.shape[0] * max(1, tokens.documents), heads, sum(Ranges.widths(channels))
    empty = partial(first.new_empty, shape, dtype=torch.float32)
    if not native.runs_kernels(first):
        return plan.produce(empty, _measure_each, channels, *operands)
    operands, ranges = _readable(operands), empty()
    described = [operand.for_kernels() for operand in operands]
    native.kernels.measure_heads(described, table_for_kernels(ranges), native.stream(first))
    return ranges


def quantize_heads(operands: list[AttentionOperand], table: Tensor) -> list[Tensor]:
    """Contiguous, with zeros for padding. A step that is not finite keeps an overflow visible."""
    if not native.runs_kernels(operands[0].x):
        return [plan.produce(each.empty_quantized, quantize_heads_reference, each, table) for each in operands]
    operands, outs = _readable(operands), [operand.empty_quantized() for operand in operands]
    described = list(map(AttentionOperand.for_kernels, operands, outs))
    native.kernels.quantize_heads(described, table_for_kernels(table), native.stream(table))
    return outs


def dequantize_heads(role: int, x: Tensor, table: Tensor, tokens: Tokens, dtype: torch.dtype, head_dim: int) -> Tensor:
    """K stays centred."""

    def reference(x: Tensor, table: Tensor, tokens: Tokens) -> Tensor:
        step, centre = _step_and_centre(role, tokens.scales(table, x))
        values = (from_integers(x) if role in (QUERY, KEY) else x.view(E4M3).float())[..., :head_dim] * step[
            ..., :head_dim
        ]
        return (values if role == KEY else values.add_(centre[..., :head_dim])).to(dtype)

    return plan.produce(partial(x.new_empty, (*x.shape[:3], head_dim), dtype=dtype), reference, x, table, tokens)


def scales_of(ranges: Tensor, known: Tensor | None, key_heads: int, softmax: Softmax) -> Tensor:
    """The forward's table or, given that, the backward's."""
    sequences, heads, columns = ranges.shape
    shape = (sequences, heads - 2 * key_heads, sum(HeadScales.widths(columns // 4))) if known is None else known.shape
    empty = partial(ranges.new_empty, shape)
    if not native.runs_kernels(ranges):
        if known is None:
            return plan.produce(empty, forward_scales, ranges, key_heads, softmax)
        return plan.produce(empty, backward_scales, ranges, known, key_heads, softmax)
    table = empty()
    tables = [_NO_TABLE if each is None else table_for_kernels(each) for each in (ranges, known, table)]
    native.kernels.derive_scales(*tables, key_heads, softmax.scale, softmax.dropout, native.stream(table))
    return table


def quantize_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: tuple[Tokens, Tokens],
    share: Share,
    softmax: Softmax,
    rope: Sequence[RopeTable | None] = (None,),
    sinks: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three quantized, and the table of their `HeadScales`. `tokens` and `rope` are for queries and for keys."""
    key_width, value_width = widths_of(k.shape[3], v.shape[3])
    # A sink's logit does not move with the keys' centre. Weights that a sink or dropout has thinned do not sum to 1,
    # and so cannot bring the values' back.
    operands = [
        AttentionOperand(QUERY, q, key_width, tokens[0], rope[0]),
        AttentionOperand(KEY, k, key_width, tokens[1], rope[-1], centred=not sinks),
        AttentionOperand(VALUE, v, value_width, tokens[1], centred=not (sinks or softmax.dropout)),
    ]
    share(ranges := measure(operands))
    table = scales_of(ranges, None, k.shape[2], softmax)
    q, k, v = quantize_heads(operands, table)
    return q, k, v, table


def quantize_gradient(
    grad: Tensor, v: Tensor, scales: Tensor, tokens: Tokens, share: Share, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """It quantized as `v` is, and the backward's table."""
    operands = [AttentionOperand(GRADIENT, grad, v.shape[3], tokens)]
    share(ranges := measure(operands))
    table = scales_of(ranges, scales, v.shape[2], softmax)
    return quantize_heads(operands, table)[0], table
