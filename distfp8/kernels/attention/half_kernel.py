"""Our Hopper kernels for 16-bit attention, which take every task: see csrc/attention/half/api.h."""

from typing import Any

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.attention import operands, order
from distfp8.kernels.attention.merge import Partial, empty_lse
from distfp8.kernels.attention.operands import aligned, cropped, empty_like, width_of
from distfp8.kernels.attention.task import BoundScoreMod, Gradients, Task

_WIDEST_FOR_ONE_PASS = 128  # as in csrc/attention/half/work.cuh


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


def _options(task: Task, s: BoundScoreMod, work: order.WorkOrder) -> tuple[Any, ...]:
    places = [(0, 0)] * 2 if s.places is None else [(side.data_ptr(), side.stride(0)) for side in s.places]
    in_fp32 = [each is not None and each.dtype == torch.float32 for each in (s.bias, s.bias_gradient)]
    terms: tuple[Any, ...] = (*map(_per_score, (task.softmax.mask, s.bias, s.bias_gradient, s.slopes)), *places)
    terms += native.address(s.peaks), *in_fp32, s.early, s.by_document, task.softmax.scale, s.cap
    return *operands.visibility_and_dropout(task), terms, work


def _pass(tensors: list[Tensor], lse: Tensor, scratch: Tensor, adds: bool) -> tuple[Any, ...]:
    lse_stride = lse.stride(1) if lse.shape[1] > 1 else lse.stride(0)
    return *map(native.heads, tensors), lse.data_ptr(), lse_stride, scratch.data_ptr(), adds


def _operands(*tensors: Tensor) -> list[Tensor]:
    return [aligned(x, width_of(x)) for x in tensors]


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task, into: Partial | None = None) -> Partial:
    """`into` is a span of the rows of a contiguous FP32 result, with which this one is merged."""
    if task.packed and not task.packed.exact:
        operands.check_bounds(task.packed, q.shape[1], k.shape[1])
    query, key, value = _operands(q, k, v)
    if into is not None:
        out, lse = into
    elif task.softmax.starts_sums:
        out, lse = q.new_empty((*q.shape[:3], value.shape[3]), dtype=torch.float32), empty_lse(q)
    else:
        out, lse = empty_like(query, value.shape[3]), empty_lse(q)
    scratch, score_mod = lse.new_empty(1), _readable(task, q.dtype)
    described = _pass([query, key, value, out], lse, scratch, into is not None)
    native.kernels.attend_half(described, *_options(task, score_mod, order.by_queries(q, k, task)), native.stream(q))
    return Partial(cropped(out, v.shape[3]), lse)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task, into: Tensor | None = None
) -> Gradients:
    """dq is added to `into`, which is FP32."""
    d_out, query, key, value, out = _operands(grad, q, k, v, result.out)
    lse = result.lse if len(q) == 1 and result.lse.stride(2) == 1 else result.lse.contiguous()
    in_fp32 = task.softmax.starts_sums or width_of(q, v) <= _WIDEST_FOR_ONE_PASS
    dq = into if into is not None else q.new_empty(query.shape, dtype=torch.float32) if in_fp32 else empty_like(query)
    together, work = order.with_shared_keys(q, k, v, task)
    heads, documents = q.shape[2] // together, len(task.packed.cu_keys) - 1 if task.packed else 0
    dk, dv = (
        empty_like(x) if heads == x.shape[2] else x.new_empty(*x.shape[:2], heads, x.shape[3]) for x in (key, value)
    )
    nbytes = native.kernels.half_scratch_bytes(native.heads(query), documents)
    sources = [grad, *result, *(task.packed[:1] if task.packed else ())]
    scratch, summarized = task.softmax.remembered(sources, lambda: q.new_empty(nbytes, dtype=torch.uint8))
    described, score_mod = _pass([query, key, value, out], lse, scratch, into is not None), _readable(task, q.dtype)
    options = summarized and into is not None, *_options(task, score_mod, work)
    native.kernels.attend_half_backward(described, *map(native.heads, (d_out, dq, dk, dv)), *options, native.stream(q))
    finishes = not task.softmax.joins_sums
    totals = [empty_like(query) if finishes and in_fp32 and into is None and not task.softmax.starts_sums else dq]
    totals += [empty_like(key), empty_like(value)] if finishes and heads != k.shape[2] else [dk, dv]
    if pairs := [tuple(map(native.heads, pair)) for pair in zip((dq, dk, dv), totals) if pair[0] is not pair[1]]:
        native.kernels.sum_heads(*zip(*pairs), native.stream(q))
    dq, dk, dv = (cropped(total, x.shape[3]) for total, x in zip(totals, (q, k, v)))
    return dq, dk, dv
