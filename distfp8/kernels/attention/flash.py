"""FlashAttention-2, through aten. It measures windows from the bottom-right diagonal."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distfp8 import _torch, settings
from distfp8.kernels.attention import operands
from distfp8.kernels.attention.merge import Partial, empty_lse
from distfp8.kernels.attention.operands import aligned, as_batch, cropped, empty_like, end_to_end, width_of
from distfp8.kernels.attention.task import Gradients, Packed, Softmax, Task, Window
from userbuffers import plan


def _window(q: Tensor, k: Tensor, task: Task) -> Window:
    low, high = task.band if task.packed else task.band.shifted(q.shape[-3] - k.shape[-3])
    return Window(-1 if low is None else -low, -1 if high is None else high)


def _needs_packing(q: Tensor, k: Tensor, task: Task) -> bool:
    """Whether the dense call would cut the window's right side to the number of keys."""
    queries, keys = q.shape[1], k.shape[1]
    return not (task.packed or task.band == (None, None) or queries <= keys or 0 <= _window(q, k, task).right < keys)


def _as_documents(q: Tensor, k: Tensor, task: Task) -> Task:
    (batch, queries), keys = q.shape[:2], k.shape[1]
    entries = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    packed = Packed(entries * queries, entries * keys, queries, keys, bottom_right=True, paired=False)
    return Task(task.band.shifted(queries - keys), packed, task.softmax)


def _longest(cu_seqlens: Tensor, given: int, tokens: int) -> int:
    if given:
        return min(given, tokens)
    return tokens if torch.cuda.is_current_stream_capturing() else int(cu_seqlens.diff().max())


def _arguments(q: Tensor, k: Tensor, task: Task) -> dict[str, Any]:
    window, packed = _window(q, k, task), task.packed
    cu_queries, cu_keys, max_q, max_k = None, None, q.shape[-3], k.shape[-3]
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
    operands.check_bounds(packed, queries, keys)
    if packed.cu_keys is not packed.cu_queries and not packed.bottom_right and task.band != (None, None):
        message = "cu_seqlens_q and cu_seqlens_kv differ. Build the layer with attention_type='cross'."
        _torch.assert_async((packed.cu_queries == packed.cu_keys).all(), message)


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
    _torch.set_deterministic(True, warn_only=False)
    try:
        yield
    finally:
        _torch.set_deterministic(enabled, warn_only=warn_only)


@contextlib.contextmanager
def _seeded(softmax: Softmax, device: torch.device) -> Iterator[None]:
    """aten draws from the default generator. Inside, its Philox state is (seed, offset 0)."""
    if not softmax.dropout:
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(softmax.whole_seed())
    try:
        yield
    finally:
        generator.set_state(state)


def _philox_state(softmax: Softmax, device: torch.device) -> Tensor:
    """What a forward under `_seeded` started from, as int64 [seed, offset]. It is not read without dropout."""
    if not softmax.dropout:
        return torch.empty(2, dtype=torch.int64, device=device)
    state = torch.zeros(2, dtype=torch.int64, device=device)
    state[:1].fill_(softmax.whole_seed())  # a copy from the host would wait for the stream
    return state


def _forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """This and `_backward` take `_operands`."""
    packed = None if task.packed is None or task.packed.exact else task.packed
    if packed:
        _check_on_device(packed, task, len(q), len(k))
    with _seeded(task.softmax, q.device):
        out, lse, *_ = _torch.flash_forward(q, k, v, return_debug_mask=False, **_arguments(q, k, task))
    if packed:  # only here can a row be empty, which the kernel marks with +inf
        padding = _padding(packed.cu_queries, len(q))
        out.masked_fill_(padding, 0)
        lse.masked_fill_(padding.view(-1) | (lse == math.inf), -math.inf)
    return out, lse


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, task: Task) -> list[Tensor]:
    lse = lse.masked_fill(lse == -math.inf, math.inf) if task.packed else lse
    state = _philox_state(task.softmax, q.device).view(torch.uint64)
    with contextlib.nullcontext() if settings.ALLOW_NONDETERMINISTIC() else _repeatable():
        dq, dk, dv = _torch.flash_backward(
            grad, q, k, v, out, lse.contiguous(), rng_state=state, unused=state[1], **_arguments(q, k, task)
        )
    if (packed := task.packed) and not packed.exact:
        dq.masked_fill_(padding := _padding(packed.cu_queries, len(q)), 0)
        if packed.cu_keys is not packed.cu_queries or len(k) != len(q):
            padding = _padding(packed.cu_keys, len(k))
        dk.masked_fill_(padding, 0)
        dv.masked_fill_(padding, 0)
    return [dq, dk, dv]


def _packed_forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Partial:
    out, lse = forward(end_to_end(q), end_to_end(k), end_to_end(v), _as_documents(q, k, task))
    return Partial(as_batch(out, len(q)), as_batch(lse, len(q), 2))


def _packed_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    grads, queries, keys, values, out = map(end_to_end, (grad, q, k, v, result.out))
    dq, dk, dv = backward(
        grads, queries, keys, values, Partial(out, end_to_end(result.lse, 2)), _as_documents(q, k, task)
    )
    return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Partial:
    if _needs_packing(q, k, task):
        shape = *q.shape[:3], v.shape[3]
        return plan.produce(lambda: Partial(q.new_empty(shape), empty_lse(q)), _packed_forward, q, k, v, task)
    query, key, value = _operands(task, width_of(q, v), q, k, v)
    out, lse = plan.produce(lambda: (empty_like(query), empty_lse(query)), _forward, query, key, value, task)
    out = cropped(out, v.shape[3])
    return Partial(out[None], lse[None]) if task.packed else Partial(out, lse)


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    if _needs_packing(q, k, task):
        arguments = grad, q, k, v, result, task
        return plan.produce(lambda: (empty_like(q), empty_like(k), empty_like(v)), _packed_backward, *arguments)
    d_out, *inputs, out = _operands(task, width_of(q, v), grad, q, k, v, result.out)
    lse = result.lse[0] if task.packed else result.lse
    gradients = plan.produce(lambda: list(map(empty_like, inputs)), _backward, d_out, *inputs, out, lse, task)
    dq, dk, dv = (cropped(each[None] if task.packed else each, x.shape[3]) for each, x in zip(gradients, (q, k, v)))
    return dq, dk, dv
