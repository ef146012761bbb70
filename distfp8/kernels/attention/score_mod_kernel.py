"""Our Hopper kernels for 16-bit attention, which take all of `BoundScoreMod` and arbitrary masks."""

from typing import Any

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.attention import operands
from distfp8.kernels.attention.merge import Partial, empty_lse
from distfp8.kernels.attention.operands import FORWARD, KEYS, QUERIES, aligned, common_width, cropped, empty_like
from distfp8.kernels.attention.task import BoundScoreMod, Gradients, Task


def _per_score(term: Tensor | None) -> tuple[int, ...]:
    if term is None:
        return (0,) * 5
    strides = [stride if size > 1 else 0 for size, stride in zip(term.shape, term.stride())]
    return term.data_ptr(), *strides, *[0] * (4 - term.dim())


def _readable(task: Task, dtype: torch.dtype) -> BoundScoreMod:
    """In the dtypes that the kernels read."""
    score_mod = task.softmax.score_mod or BoundScoreMod()
    bias = score_mod.bias if score_mod.bias is None or score_mod.bias.dtype == dtype else score_mod.bias.float()
    return score_mod._replace(bias=bias, slopes=None if score_mod.slopes is None else score_mod.slopes.float())


def _run(kind: int, sides: list[list[Tensor]], lse: Tensor, pairs: Tensor | None, task: Task, s: BoundScoreMod) -> None:
    tensors = *([native.heads(x) for x in side] for side in sides), lse.data_ptr(), native.address(pairs)
    places = [(0, 0)] * 2 if s.places is None else [(side.data_ptr(), side.stride(0)) for side in s.places]
    fp32_bias = s.bias is not None and s.bias.dtype == torch.float32
    terms: tuple[Any, ...] = (*map(_per_score, (task.softmax.mask, s.bias, s.bias_gradient, s.slopes)), *places)
    terms += native.address(s.peaks), fp32_bias, s.early, s.by_document, task.softmax.scale, s.cap
    native.kernels.attend_score_mod(kind, tensors, *operands.visibility_and_dropout(task), terms, native.stream(lse))


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Partial:
    if task.packed and not task.packed.exact:
        operands.check_bounds(task.packed, q.shape[1], k.shape[1])
    query, key, value = (aligned(x, common_width(q, v)) for x in (q, k, v))
    out, lse = empty_like(query), empty_lse(q)
    _run(FORWARD, [[query], [key, value], [out]], lse, None, task, _readable(task, q.dtype))
    return Partial(cropped(out, v.shape[3]), lse)


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    d_out, query, key, value, out = (aligned(x, common_width(q, v)) for x in (grad, q, k, v, result.out))
    dq, dk, dv = map(empty_like, (query, key, value))
    lse, score_mod = result.lse.contiguous(), _readable(task, q.dtype)
    statistics = lse.new_empty((*lse.shape, 2))
    _run(QUERIES, [[query, d_out, out], [key, value], [dq]], lse, statistics, task, score_mod)
    _run(KEYS, [[key, value], [query, d_out], [dk, dv]], lse, statistics, task, score_mod)
    return cropped(dq, q.shape[3]), cropped(dk, k.shape[3]), cropped(dv, v.shape[3])
