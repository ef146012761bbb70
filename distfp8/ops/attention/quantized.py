"""Attention's operands as bytes, and the numbers that go with them.

Q and K are INT8, which has twice E4M3's precision where the softmax is most sensitive. K first loses the middle of
each channel's range, which no softmax notices. V and the output's gradient are E4M3. Each head has one step, from
the tensor's own range. All are held as int8 tensors, with their channels padded to 64 or 128.

Weights are rounded to E4M3 in the forward. The backward rounds them and the scores' gradients to E5M2, whose range
holds them under scales that are known beforehand.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.ops import native

E4M3 = torch.float8_e4m3fn
WIDEST = 128
FORWARD_BITS, BACKWARD_BITS = 8, 15  # by which weights are raised before they are rounded

_TINY = 2.0**-126
Share = Callable[[Tensor], None]  # replaces values by their maximum over the ranks that split the sequence


class Factors(NamedTuple):
    """For each query head. In this order they are the columns of a table, as in csrc/attention/heads.cuh."""

    score: Tensor  # from an integer score to a base-2 logit
    weight_gradient: Tensor  # from grad @ v.T, so that a raised weight times it fits E5M2
    expectation: Tensor  # likewise from grad . out
    query_result: Tensor  # from sums of bytes to the output, or to dq
    key_result: Tensor
    value_result: Tensor


class Scales(NamedTuple):
    """What a byte is worth. Each is [key heads, query heads of each], or broadcasts to that."""

    q: Tensor
    k: Tensor
    v: Tensor
    longest_value: Tensor  # the largest norm of a token of V, in its steps

    @staticmethod
    def of(table: Tensor) -> "Scales":
        q, k, v, longest = table.split([table.shape[1] - 3, 1, 1, 1], 1)
        return Scales(q, k, v, longest)

    def forward(self, softmax_scale: float, dropout: float) -> Tensor:
        score = self._score(softmax_scale)
        return _table(Factors(score, score, score, self.v / (1 - dropout), score, score))

    def backward(self, softmax_scale: float, dropout: float, step: Tensor, longest_gradient: Tensor) -> Tensor:
        """A score's gradient is at most half the product of the two longest tokens. Heads that add to one dk bring
        their steps of Q with them."""
        room = 2 * 57344 * (1 - dropout) / (longest_gradient * self.longest_value)
        raised, coarsest = room.log2().floor().exp2(), self.q.amax(1, keepdim=True)
        own, unit = raised * (self.q / coarsest), step * self.v * softmax_scale
        lowered, kept = own * 2.0**-BACKWARD_BITS, 1 / (1 - dropout)
        results = unit / own * self.k, unit / raised * coarsest, step * (2.0**-BACKWARD_BITS * kept)
        return _table(Factors(self._score(softmax_scale), lowered * kept, lowered / self.v, *results))

    def _score(self, softmax_scale: float) -> Tensor:
        return (self.q * self.k * (softmax_scale * math.log2(math.e))).clamp(min=2.0**-100)


def _table(factors: Factors) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*factors), -1).flatten(0, 1)


def width_of(channels: int) -> int:
    return 64 if channels <= 64 else WIDEST


def measure_reference(x: Tensor, real: Tensor | None, ranges: Tensor) -> None:
    wide = pad(x.float(), (0, width_of(x.shape[3]) - x.shape[3]))
    found = torch.cat([wide, -wide, wide.square().sum(3, keepdim=True)], 3).nan_to_num(math.inf, math.inf, -math.inf)
    found = found if real is None else found.masked_fill(~real[:, None, None], -math.inf)
    torch.maximum(ranges, found.amax((0, 1)), out=ranges)


def measure(x: Tensor, real: Tensor | None, ranges: Tensor) -> None:
    """Raise each head's row of `ranges` to its channels' maxima, their negatives', and its largest squared norm."""
    if x.numel() and native.runs_kernels(x):
        x = native.with_dense_channels(x)
        native.kernels.measure_heads(
            native.heads(x), native.address(real), ranges.data_ptr(), width_of(x.shape[3]), native.queue(x)
        )
    elif x.numel():
        measure_reference(x, real, ranges)


def to_bytes_reference(
    x: Tensor, real: Tensor | None, centres: Tensor | None, scales: Tensor, integers: bool
) -> Tensor:
    wide = pad(x.float(), (0, width_of(x.shape[3]) - x.shape[3]))
    wide = (wide if centres is None else wide - centres) * scales[:, None]
    wide = wide if real is None else wide.masked_fill(~real[:, None, None], 0)
    return (
        wide.nan_to_num(-127).clamp(-127, 127).round().char()
        if integers
        else wide.clamp(-448, 448).to(E4M3).view(torch.int8)
    )


def to_bytes(x: Tensor, real: Tensor | None, centres: Tensor | None, scales: Tensor, integers: bool) -> Tensor:
    """Contiguous, with zeros for tokens that are not real. A step that is not finite keeps an overflow visible."""
    if not (x.numel() and native.runs_kernels(x)):
        return to_bytes_reference(x, real, centres, scales, integers).contiguous()
    x, out = native.with_dense_channels(x), x.new_empty(*x.shape[:3], width_of(x.shape[3]), dtype=torch.int8)
    inputs = native.heads(x), native.address(real), native.address(centres), scales.data_ptr()
    native.kernels.quantize_heads(*inputs, integers, native.heads(out), native.queue(x))
    return out


def _ranges(tensors: list[tuple[Tensor, Tensor | None]], share: Share) -> Tensor:
    counts, first = [x.shape[2] for x, _ in tensors], tensors[0][0]
    ranges = first.new_full((sum(counts), 2 * width_of(first.shape[3]) + 1), -math.inf, dtype=torch.float32)
    for (x, real), rows in zip(tensors, ranges.split(counts)):
        measure(x, real, rows)
    share(ranges)
    return ranges.nan_to_num_(posinf=math.inf, neginf=0)


def _longest(squares: Tensor, step: Tensor, width: int) -> Tensor:
    """The bounds always hold, and stand in where the squares have left FP32's range."""
    return (squares.sqrt() / step).clamp(448, 448 * math.sqrt(width))


def quantize_inputs(
    q: Tensor, k: Tensor, v: Tensor, real: tuple[Tensor | None, Tensor | None], share: Share
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three as bytes, and the table of their `Scales`. `real` marks the queries and keys that are no padding."""
    counts, width = [x.shape[2] for x in (q, k, v)], width_of(q.shape[3])
    ranges = _ranges([(q, real[0]), (k, real[1]), (v, real[1])], share)
    high, low, _ = ranges.split(counts)[1].split([width, width, 1], 1)
    centres = torch.add(high * 0.5, low, alpha=-0.5)
    high.sub_(centres), low.add_(centres)
    q_amax, k_amax, v_amax = ranges[:, :-1].amax(1, keepdim=True).split(counts)
    # A head far smaller than its neighbours would lose its scores' gradients to underflow.
    q_amax = q_amax.view(counts[1], -1)
    q_amax = torch.maximum(q_amax, q_amax.amax(1, keepdim=True) / 8)
    steps = torch.cat([(q_amax / 127).view(-1, 1), k_amax / 127, v_amax / 448]).clamp_(min=_TINY)
    (q_step, k_step, v_step), inverses = steps.split(counts), steps.view(-1).reciprocal().split(counts)
    return (
        to_bytes(q, real[0], None, inverses[0], integers=True),
        to_bytes(k, real[1], centres, inverses[1], integers=True),
        to_bytes(v, real[1], None, inverses[2], integers=False),
        torch.cat([q_step.view(counts[1], -1), k_step, v_step, _longest(ranges[-counts[2] :, -1:], v_step, width)], 1),
    )


def quantize_gradient(grad: Tensor, key_heads: int, real: Tensor | None, share: Share) -> tuple[Tensor, Tensor, Tensor]:
    """Its bytes, and for each key head the step and the longest token. The heads that add to one dv share a step."""
    ranges = _ranges([(grad, real)], share).unflatten(0, (key_heads, -1)).amax(1)
    step = (ranges[:, :-1].amax(1, keepdim=True) / 448).clamp_(min=_TINY)
    inverse = step.reciprocal().expand(-1, grad.shape[2] // key_heads).flatten().contiguous()
    return (
        to_bytes(grad, real, None, inverse, integers=False),
        step,
        _longest(ranges[:, -1:], step, width_of(grad.shape[3])),
    )


def dequantize(q: Tensor, k: Tensor, v: Tensor, scales: Scales, dtype: torch.dtype, channels: int) -> list[Tensor]:
    """K stays centred."""
    pairs = ((q, scales.q), (k, scales.k), (v.view(E4M3), scales.v))
    return [(x[..., :channels].float() * step.reshape(-1, 1)).to(dtype) for x, step in pairs]
