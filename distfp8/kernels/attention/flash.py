"""FlashAttention-2, through aten. It measures windows from the bottom-right diagonal."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distfp8 import settings
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.operands import (
    aligned,
    as_batch,
    common_width,
    cropped,
    end_to_end,
    philox_state,
    seeded,
)
from distfp8.kernels.attention.padding import check_bounds
from distfp8.kernels.attention.task import Gradients, Packed, Task, Window

_aten = torch.ops.aten


def _window(q: Tensor, k: Tensor, task: Task) -> Window:
    low, high = task.band if task.packed else task.band.shifted(q.shape[1] - k.shape[1])
    return Window(-1 if low is None else -low, -1 if high is None else high)


def _repacked(q: Tensor, k: Tensor, task: Task) -> Task | None:
    """The batch as packed documents, if the dense call would cut the window's right side to the number of keys."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    if task.packed or task.band == (None, None) or queries <= keys or 0 <= _window(q, k, task).right < keys:
        return None
    entries = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    packed = Packed(entries * queries, entries * keys, queries, keys, bottom_right=True, paired=False)
    return Task(task.band.shifted(queries - keys), packed, task.softmax)


def _longest(cu_seqlens: Tensor, given: int, tokens: int) -> int:
    if given:
        return min(given, tokens)
    return tokens if torch.cuda.is_current_stream_capturing() else int(cu_seqlens.diff().max())


def _arguments(q: Tensor, k: Tensor, task: Task) -> dict[str, Any]:
    window, packed = _window(q, k, task), task.packed
    cu_queries, cu_keys, max_q, max_k = None, None, q.shape[1], k.shape[1]
    if packed:
        cu_queries, cu_keys = packed.cu_queries.contiguous(), packed.cu_keys.contiguous()
        # A bound of 1 selects a decoding path that assumes one query in every document, and the bound on keys
        # also stands for a window without limit. Bounds that are too high are harmless.
        max_q = max(2, _longest(cu_queries, packed.longest_query, max_q))
        max_k = max(max_q, _longest(cu_keys, packed.longest_key, max_k))
    return {
        "cum_seq_q": cu_queries,
        "cum_seq_k": cu_keys,
        "max_q": max_q,
        "max_k": max_k,
        "dropout_p": task.softmax.dropout,
        "is_causal": window == (-1, 0),
        "scale": task.softmax.scale,
        "window_size_left": window.left,
        "window_size_right": window.right,
    }


def _check_on_device(packed: Packed, task: Task, queries: int, keys: int) -> None:
    check_bounds(packed, queries, keys)
    if packed.cu_keys is not packed.cu_queries and not packed.bottom_right and task.band != (None, None):
        message = "cu_seqlens_q and cu_seqlens_kv differ. Build the layer with attention_type='cross'."
        torch._assert_async((packed.cu_queries == packed.cu_keys).all(), message)


def _padding(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """The rows after the last document, which the kernels leave unwritten, as [tokens, 1, 1]."""
    return (torch.arange(tokens, device=cu_seqlens.device) >= cu_seqlens[-1]).view(-1, 1, 1)


def _operands(task: Task, width: int, *tensors: Tensor) -> list[Tensor]:
    return [aligned(tensor[0] if task.packed else tensor, width) for tensor in tensors]


@contextlib.contextmanager
def _repeatable() -> Iterator[None]:
    """aten takes the choice of a deterministic backward from torch's global flag alone."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Partial:
    if repacked := _repacked(q, k, task):
        out, lse = forward(end_to_end(q), end_to_end(k), end_to_end(v), repacked)
        return Partial(as_batch(out, len(q)), as_batch(lse, len(q), 2))
    if task.packed and not task.packed.exact:
        _check_on_device(task.packed, task, q.shape[1], k.shape[1])
    with seeded(task.softmax, q.device):
        out, lse, *_ = _aten._flash_attention_forward.default(
            *_operands(task, common_width(q, v), q, k, v), return_debug_mask=False, **_arguments(q, k, task)
        )
    if task.packed and not task.packed.exact:  # only here can a row be empty, which the kernel marks with +inf
        padding = _padding(task.packed.cu_queries, q.shape[1])
        out.masked_fill_(padding, 0)
        lse.masked_fill_(padding.view(-1) | (lse == math.inf), -math.inf)
    return Partial(cropped(out[None], v), lse[None]) if task.packed else Partial(cropped(out, v), lse)


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    if repacked := _repacked(q, k, task):
        grads, queries, keys, values, out = map(end_to_end, (grad, q, k, v, result.out))
        result = Partial(out, end_to_end(result.lse, 2))
        dq, dk, dv = backward(grads, queries, keys, values, result, repacked)
        return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)
    lse = result.lse[0].masked_fill(result.lse[0] == -math.inf, math.inf) if task.packed else result.lse
    state = philox_state(task.softmax, q.device).view(torch.uint64)
    with contextlib.nullcontext() if settings.ALLOW_NONDETERMINISTIC() else _repeatable():
        dq, dk, dv = _aten._flash_attention_backward.default(
            *_operands(task, common_width(q, v), grad, q, k, v, result.out),
            lse.contiguous(),
            rng_state=state,
            unused=state[1],
            **_arguments(q, k, task),
        )
    if task.packed and not task.packed.exact:
        dq.masked_fill_(_padding(task.packed.cu_queries, q.shape[1]), 0)
        padding = _padding(task.packed.cu_keys, k.shape[1])
        dk.masked_fill_(padding, 0)
        dv.masked_fill_(padding, 0)
    if task.packed:
        dq, dk, dv = dq[None], dk[None], dv[None]
    return cropped(dq, q), cropped(dk, k), cropped(dv, v)
