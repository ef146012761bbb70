"""Cuts a call down to the rows that matter, hands it to a backend, and puts the results in their place."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.attention.backends import BACKENDS, Backend, Choice, choose
from distfp8.kernels.attention.merge import Partial, added, merged
from distfp8.kernels.attention.operands import as_batch, end_to_end, width_of
from distfp8.kernels.attention.rows import Rows
from distfp8.kernels.attention.segments import Call, Segments
from distfp8.kernels.attention.task import Band, Gradients, Packed, Segment, Softmax, Task, Window, rows
from distfp8.settings import notice

AnySegments = Segment | Segments | Packed
Sums = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the gradients of q, k and v so far


class _Cut(NamedTuple):
    """One call of a backend: queries that see a key, and keys that a query sees."""

    queries: Rows
    keys: Rows
    tensors: tuple[Tensor, Tensor, Tensor]  # those rows of q, k and v; a packed task's are a batch of one
    task: Task

    def backend(self) -> Backend:
        choice = choose(*self.tensors, self.task)
        if self.tensors[0].is_cuda and choice.name.endswith("PyTorch"):
            notice(f"Attention runs on its slowest backend, {choice}.")
        return BACKENDS[choice.name]

    def adds_in_place(self, backend: Backend, *totals: Tensor) -> bool:
        """Whether the backend can reach its queries' rows of these."""
        one_view = self.queries.span is not None and len(self.tensors[0]) == len(totals[0])
        dense = all(x.dtype == torch.float32 and x.is_contiguous() for x in totals)
        return backend.accumulates and one_view and dense and width_of(totals[0]) == totals[0].shape[3]


def _calls(q: Tensor, k: Tensor, segments: AnySegments, window: Window, apart: bool) -> list[Call]:
    if isinstance(segments, Segments):
        return [Call.of(block) for block in segments.blocks] if apart else segments.calls
    if isinstance(segments, Packed):
        return [Call(Rows([range(q.shape[1])]), Rows([range(k.shape[1])]), Band.of(window))]
    return [Call.of(block)] if (block := segments.visible(window)) else []


def _slices(queries: Rows, keys: Rows) -> tuple[slice, slice]:
    assert queries.span is not None and keys.span is not None
    return rows(queries.span), rows(keys.span)


def _cuts(q: Tensor, k: Tensor, v: Tensor, segments: AnySegments, window: Window, softmax: Softmax) -> Iterator[_Cut]:
    score_mod = softmax.score_mod
    placed = score_mod is not None and score_mod.needs_places
    calls = _calls(q, k, segments, window, placed) if q.numel() and k.numel() and v.numel() else []
    if calls and score_mod is not None and placed and isinstance(segments, Segments):
        score_mod = score_mod._replace(places=segments.places(q.device))
    for number, call in enumerate(calls):
        (queries, keys, band, bounds, _), own = call, softmax.forked(number) if number else softmax
        if own.quantized is not None and isinstance(segments, Segments) and len(own.quantized.scales) > len(q):
            own = own.of_documents(len(q), call.documents(q.device))
        if own.joins_sums and not (len(calls) == 1 and queries.are_all(q.shape[1]) and keys.are_all(k.shape[1])):
            own = own._replace(joins_sums=False)
        if score_mod is not None and placed:
            own = own._replace(score_mod=score_mod.of_rows(*_slices(queries, keys)))
        if softmax.mask is not None:
            mask = softmax.mask.to(q.device).expand(len(q), q.shape[2], q.shape[1], k.shape[1])
            own = own._replace(mask=mask[(..., *_slices(queries, keys))])
        tensors = queries.take(q), keys.take(k), keys.take(v)
        packed = segments if isinstance(segments, Packed) else None
        if bounds is not None:
            packed = bounds.packed(len(q), q.device)
            tensors = end_to_end(tensors[0]), end_to_end(tensors[1]), end_to_end(tensors[2])
        yield _Cut(queries, keys, tensors, Task(band, packed, own))


def choose_backend(q: Tensor, k: Tensor, v: Tensor, segments: AnySegments, window: Window, softmax: Softmax) -> Choice:
    """The backend that either pass takes first for these arguments, and why."""
    for cut in _cuts(q, k, v, segments, window, softmax):
        return choose(*cut.tensors, cut.task)
    return Choice("none", {"every backend": "is idle, as no query sees a key"})


def attend_onto(
    total: Partial | None, q: Tensor, k: Tensor, v: Tensor, segments: AnySegments, window: Window, softmax: Softmax
) -> Partial | None:
    """`total`, which may be changed, merged with these segments. None until some query has seen a key.

    The output keeps the precision in which it was made, for the caller to round once.
    """
    for cut in _cuts(q, k, v, segments, window, softmax):
        backend = cut.backend()
        if total is not None and cut.adds_in_place(backend, *total):
            backend.passes.forward(
                *cut.tensors, cut.task, Partial(cut.queries.take(total.out), cut.queries.take(total.lse, 2))
            )
            continue
        out, lse = backend.passes.forward(*cut.tensors, cut.task)
        total = merged(total, Partial(as_batch(out, len(q)), as_batch(lse, len(q), 2)), cut.queries, q)
    return total


def attend_backward_onto(
    sums: Sums,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Partial,
    segments: AnySegments,
    window: Window,
    softmax: Softmax,
) -> Sums:
    """`sums`, which may be changed, plus these segments' share of the gradients.

    `result` is over all the keys that the queries saw, in this call or any other, with its output in q's dtype.
    """
    for cut in _cuts(q, k, v, segments, window, softmax):
        d_out, out, lse = cut.queries.take(grad), cut.queries.take(result.out), cut.queries.take(result.lse, 2)
        if cut.task.packed:
            d_out, out, lse = end_to_end(d_out), end_to_end(out), end_to_end(lse, 2)
        backend, (dq, dk, dv) = cut.backend(), sums
        into = [cut.queries.take(dq)] if dq is not None and cut.adds_in_place(backend, dq) else []
        gradients = backend.passes.backward(d_out, *cut.tensors, Partial(out, lse), cut.task, *into)
        parts = [as_batch(x, len(q)) for x in gradients]
        dq = dq if into else added(dq, parts[0], cut.queries, q)
        sums = dq, added(dk, parts[1], cut.keys, k), added(dv, parts[2], cut.keys, v)
    return sums


def completed(sums: Sums, q: Tensor, k: Tensor, v: Tensor) -> Gradients:
    dq, dk, dv = (
        like.new_empty(like.shape).zero_() if total is None else total for total, like in zip(sums, (q, k, v))
    )
    return dq, dk, dv
