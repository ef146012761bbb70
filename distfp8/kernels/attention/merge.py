"""Joins, in FP32, results that were taken over different keys or queries.

A total starts as None. A first part that covers it is kept as it is, and is widened only if a second one comes.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.attention.operands import dense, with_dense_channels
from distfp8.kernels.attention.rows import Rows
from distfp8.kernels.attention.task import Softmax
from userbuffers import plan


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=accumulator_dtype(q))


def partial_dtype(tensor: Tensor, softmax: Softmax) -> torch.dtype:
    """What holds a partial gradient of `tensor` as exactly as it is computed. A GPU's backends round theirs."""
    return softmax.dtype_of(tensor) if tensor.is_cuda else accumulator_dtype(tensor)


class Partial(NamedTuple):
    """Attention over the keys seen so far. A row that has seen none holds zeros, and -inf in `lse`."""

    out: Tensor  # [batch, tokens, heads, head_dim]
    lse: Tensor  # [batch, heads, tokens]

    @staticmethod
    def empty(q: Tensor, v: Tensor) -> "Partial":
        out = q.new_empty(*q.shape[:3], v.shape[-1], dtype=accumulator_dtype(q)).zero_()
        return Partial(out, empty_lse(q).fill_(-math.inf))


class Unwritten:
    """Gives a backend's results in high precision, without computing them."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Partial:
        return Partial(q.new_empty((*q.shape[:3], v.shape[3]), dtype=accumulator_dtype(q)), empty_lse(q))

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Any:
        return [x.new_empty(x.shape, dtype=accumulator_dtype(q)) for x in (q, k, v)]


class AsSteps(NamedTuple):
    """Makes each pass of something that needs real tensors one step of a plan."""

    passes: Any  # a module, with a backend's `forward` and `backward`

    def forward(self, *arguments: Any) -> Partial:
        return Partial(*self._step(Unwritten().forward, self.passes.forward, arguments))

    def backward(self, *arguments: Any) -> Any:
        return self._step(Unwritten().backward, self.passes.backward, arguments)

    def _step(self, unwritten: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
        """A plan must know the results' dtypes and strides beforehand, so they are widened and made dense."""

        def run(*given: Any) -> list[Tensor]:
            return [_high_precision(x) for x in function(*given)]

        return plan.produce(partial(unwritten, *arguments), run, *arguments)


def accumulate_reference(total: Tensor, part: Tensor, rows: Rows, lses: tuple[Tensor, Tensor] | None = None) -> None:
    if lses is None:
        return rows.put(total, rows.take(total) + part)
    before = rows.take(lses[0], 2)
    # Two empty rows would give NaN, and any weights will do for their zeros.
    lead = torch.where(before == lses[1], 0, lses[1] - before).transpose(1, 2).unsqueeze(-1)
    rows.put(total, torch.addcmul(rows.take(total) * torch.sigmoid(-lead), part, torch.sigmoid(lead)))
    rows.put(lses[0], torch.logaddexp(before, lses[1]), 2)


def accumulate(total: Tensor, part: Tensor, rows: Rows, lses: tuple[Tensor, Tensor] | None = None) -> None:
    """Add `part` to those rows of the high-precision `total`. Given both log-sum-exps, merge two softmaxes."""
    if not (part.numel() and len(part) < 65536 and native.runs_kernels(total)):
        return plan.call(accumulate_reference, total, part, rows, lses)
    if rows.span is None and plan.building.get() is not None:  # a launch would not keep their index alive
        return plan.call(accumulate, total, part, rows, lses)
    part = with_dense_channels(part)
    index, first = (rows.index(total.device), 0) if rows.span is None else (None, rows.span.start)
    ours, theirs = (None, None) if lses is None else (lses[0], lses[1].contiguous())
    places = (native.address(index), first, native.address(ours), native.address(theirs))
    native.kernels.accumulate(native.heads(total), native.heads(part), *places, native.stream(total))


def _high_precision(tensor: Tensor) -> Tensor:
    return dense(tensor, accumulator_dtype(tensor))


def added(total: Tensor | None, part: Tensor, rows: Rows, like: Tensor) -> Tensor:
    """`part` is those rows of a gradient of `like`. `total` may be changed."""
    if total is None and rows.are_all(like.shape[1]):
        return part
    total = (
        like.new_empty(like.shape, dtype=accumulator_dtype(like)).zero_() if total is None else _high_precision(total)
    )
    accumulate(total, part, rows)
    return total


def merged(total: Partial | None, part: Partial, rows: Rows, q: Tensor) -> Partial:
    """`part` is for those rows of q. `total` may be changed."""
    if total is None and rows.are_all(q.shape[1]):
        return part
    total = Partial.empty(q, part.out) if total is None else Partial(_high_precision(total.out), total.lse.contiguous())
    accumulate(total.out, part.out, rows, (total.lse, part.lse))
    return total
