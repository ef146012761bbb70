"""Cuts a call down to the rows that matter, hands it to a backend, and puts the results in their place."""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.ops.attention.backends import BACKENDS, Backend, Choice, choose
from distfp8.ops.attention.merge import Partial, accumulator_dtype
from distfp8.ops.attention.task import Band, Gradients, Packed, Segment, Softmax, Task, Window, rows
from distfp8.settings import notice


class _Cut(NamedTuple):
    """The queries that see a key, and the keys that a query sees."""

    queries: range
    keys: range
    tensors: tuple[Tensor, Tensor, Tensor]  # those rows of q, k and v
    task: Task

    @property
    def empty(self) -> bool:
        return not all(tensor.numel() for tensor in self.tensors)


def _take(tensor: Tensor, span: range, dim: int = 1) -> Tensor:
    return tensor if len(span) == tensor.shape[dim] else tensor.narrow(dim, span.start if span else 0, len(span))


def _cut(q: Tensor, k: Tensor, v: Tensor, segments: Segment | Packed, window: Window, softmax: Softmax) -> _Cut:
    if isinstance(segments, Packed):
        return _Cut(range(q.shape[1]), range(k.shape[1]), (q, k, v), Task(Band.of(window), segments, softmax))
    band = Band.of(window).shifted(segments.offset)
    seeing = band.queries_seeing(len(segments.queries), len(segments.keys))
    seen = band.keys_seen(seeing, len(segments.keys))
    queries, keys = segments.queries[rows(seeing)], segments.keys[rows(seen)]
    if softmax.hidden is not None:
        hidden = softmax.hidden.expand(len(q), q.shape[2], q.shape[1], k.shape[1])
        softmax = softmax._replace(hidden=hidden[:, :, rows(queries), rows(keys)])
    tensors = (_take(q, queries), _take(k, keys), _take(v, keys))
    return _Cut(queries, keys, tensors, Task(band.within(seeing, seen), None, softmax))


def _backend(cut: _Cut) -> Backend:
    choice, q = choose(*cut.tensors, cut.task), cut.tensors[0]
    if q.is_cuda and choice.name == "PyTorch":
        notice(f"Attention runs on its slowest backend, {choice}.")
    return BACKENDS[choice.name]


def choose_backend(
    q: Tensor, k: Tensor, v: Tensor, segments: Segment | Packed, window: Window, softmax: Softmax
) -> Choice:
    """The backend that `attend` and `attend_backward` take for these arguments, and why."""
    cut = _cut(q, k, v, segments, window, softmax)
    return (
        Choice("none", {"every backend": "is idle, as no query sees a key"})
        if cut.empty
        else choose(*cut.tensors, cut.task)
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segment | Packed,
    window: Window,
    softmax: Softmax,
    *,
    into: Partial | None = None,
) -> Partial:
    """Output and log-sum-exp for all rows of q. With `into`, they are merged into it and it is returned.

    The output is as wide as the backend made it, for the caller to round once.
    """
    cut = _cut(q, k, v, segments, window, softmax)
    if cut.empty:
        return into or Partial.empty(q, v)
    result = _backend(cut).forward(*cut.tensors, cut.task)
    if into is None and len(cut.queries) == q.shape[1]:
        return result
    into = into or Partial.empty(q, v)
    into.merge(result, rows(cut.queries))
    return into


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Partial,
    segments: Segment | Packed,
    window: Window,
    softmax: Softmax,
    *,
    into: Gradients | None = None,
) -> Gradients:
    """These segments' share of the gradients. With `into`, FP32 accumulators, it is added to them.

    `result` is over all the keys that the queries saw, in this call or any other, with its output in q's dtype.
    """
    cut = _cut(q, k, v, segments, window, softmax)
    if cut.empty:
        return into or _zeros(q, k, v)
    result = Partial(_take(result.out, cut.queries), _take(result.lse, cut.queries, dim=2))
    parts = _backend(cut).backward(_take(grad, cut.queries), *cut.tensors, result, cut.task)
    if into is None and (len(cut.queries), len(cut.keys)) == (q.shape[1], k.shape[1]):
        return parts
    into = into or _zeros(q, k, v)
    for total, span, part in zip(into, (cut.queries, cut.keys, cut.keys), parts):
        _take(total, span).add_(part)
    return into


def _zeros(q: Tensor, k: Tensor, v: Tensor) -> Gradients:
    dq, dk, dv = (torch.zeros_like(tensor, dtype=accumulator_dtype(q)) for tensor in (q, k, v))
    return dq, dk, dv
