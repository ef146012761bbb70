"""Our Hopper kernels for 16-bit attention, which take all of `Scores` and arbitrary masks."""

from typing import Any

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.operands import aligned, common_width, cropped
from distfp8.kernels.attention.padding import check_bounds
from distfp8.kernels.attention.passes import FORWARD, KEYS, QUERIES, visibility_and_dropout
from distfp8.kernels.attention.scores import Scores
from distfp8.kernels.attention.task import Gradients, Task


def _per_score(term: Tensor | None) -> tuple[int, ...]:
    if term is None:
        return (0,) * 5
    strides = [stride if size > 1 else 0 for size, stride in zip(term.shape, term.stride())]
    return term.data_ptr(), *strides, *[0] * (4 - term.dim())


def _readable(task: Task, dtype: torch.dtype) -> Scores:
    """In the dtypes that the kernels read."""
    scores = task.softmax.scores or Scores()
    bias = scores.bias if scores.bias is None or scores.bias.dtype == dtype else scores.bias.float()
    return scores._replace(bias=bias, slopes=None if scores.slopes is None else scores.slopes.float())


def _run(kind: int, sides: list[list[Tensor]], lse: Tensor, pairs: Tensor | None, task: Task, s: Scores) -> None:
    tensors = *([native.heads(x) for x in side] for side in sides), lse.data_ptr(), native.address(pairs)
    places = [(0, 0)] * 2 if s.places is None else [(side.data_ptr(), side.stride(0)) for side in s.places]
    wide = s.bias is not None and s.bias.dtype == torch.float32
    terms: tuple[Any, ...] = (*map(_per_score, (task.softmax.hidden, s.bias, s.bias_gradient, s.slopes)), *places)
    terms += native.address(s.peaks), wide, s.early, s.by_document, task.softmax.scale, s.cap
    native.kernels.attend_scored(kind, tensors, *visibility_and_dropout(task), terms, native.stream(lse))


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Partial:
    if task.packed and not task.packed.exact:
        check_bounds(task.packed, q.shape[1], k.shape[1])
    query, key, value = (aligned(x, common_width(q, v)) for x in (q, k, v))
    out, lse = torch.empty_like(query), q.new_empty((len(q), q.shape[2], q.shape[1]), dtype=torch.float32)
    _run(FORWARD, [[query], [key, value], [out]], lse, None, task, _readable(task, q.dtype))
    return Partial(cropped(out, v), lse)


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    d_out, query, key, value, out = (aligned(x, common_width(q, v)) for x in (grad, q, k, v, result.out))
    dq, dk, dv = map(torch.empty_like, (query, key, value))
    lse, scores = result.lse.contiguous(), _readable(task, q.dtype)
    statistics = lse.new_empty((*lse.shape, 2))
    _run(QUERIES, [[query, d_out, out], [key, value], [dq]], lse, statistics, task, scores)
    _run(KEYS, [[key, value], [query, d_out], [dk, dv]], lse, statistics, task, scores)
    return cropped(dq, q), cropped(dk, k), cropped(dv, v)
