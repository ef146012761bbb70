"""What the backends demand of their operands, and how our kernels are told of a task: see csrc/attention/api.h."""

import math
from typing import Any

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.kernels.attention.task import Packed, Task
from userbuffers import plan

FORWARD, QUERIES, KEYS = range(3)

_VECTOR = 8  # 16-bit elements in the 16 bytes that the kernels load at once
_UNBOUNDED = 1 << 29


def common_width(q: Tensor, v: Tensor) -> int:
    return -(-max(q.shape[-1], v.shape[-1]) // _VECTOR) * _VECTOR


def aligned(tensor: Tensor, width: int) -> Tensor:
    """The tensor itself if it has `width` dense channels in aligned rows, and otherwise a copy padded with zeros."""
    *outer, inner = tensor.stride()
    head_dim = tensor.shape[-1]
    if head_dim == width and inner == 1 and tensor.data_ptr() % 16 == 0 and all(s and s % _VECTOR == 0 for s in outer):
        return tensor
    copy = tensor.new_empty(*tensor.shape[:-1], width)
    (copy if head_dim == width else copy.zero_())[..., :head_dim] = tensor
    return copy


def cropped(tensor: Tensor, head_dim: int) -> Tensor:
    """Without the channels that pad it."""
    return tensor if tensor.shape[-1] == head_dim else tensor[..., :head_dim]


def with_dense_channels(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.new_empty(x.shape).copy_(x)


def dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In one copy, if it needs any."""
    return x if x.dtype == dtype and x.is_contiguous() else x.new_empty(x.shape, dtype=dtype).copy_(x)


def strides_like(x: Tensor) -> list[int]:
    """Dense, in the order of its own."""
    shape, strides, step = x.shape, list(x.stride()), 1
    for _, size, dim in sorted(zip(strides, shape, range(len(shape)))):
        strides[dim], step = step, step * size
    return strides


def empty_like(x: Tensor) -> Tensor:
    """As torch's, which the libraries' results follow."""
    return x.new_empty_strided(x.shape, strides_like(x))


def end_to_end(tensor: Tensor, tokens: int = 1) -> Tensor:
    """As a batch of one, joined along dimension `tokens`."""
    return tensor if len(tensor) == 1 else tensor.movedim(0, tokens - 1).flatten(tokens - 1, tokens)[None]


def as_batch(tensor: Tensor, batch: int, tokens: int = 1) -> Tensor:
    """Undoes `end_to_end`."""
    return tensor if len(tensor) == batch else tensor[0].unflatten(tokens - 1, (batch, -1)).movedim(tokens - 1, 0)


def visibility_and_dropout(task: Task) -> tuple[tuple[Any, ...], tuple[int, int]]:
    (low, high), packed, softmax = task
    low = -_UNBOUNDED if low is None else max(low, -_UNBOUNDED)
    high = _UNBOUNDED if high is None else min(high, _UNBOUNDED)
    documents: tuple[Any, ...] = (0, None, None, False)
    if packed:
        bounds = packed.cu_queries.contiguous(), packed.cu_keys.contiguous()
        documents = (len(bounds[0]) - 1, *bounds, packed.bottom_right)
    return (low, high, *documents), (softmax.seed, min(math.ceil(softmax.dropout * 2**32), 2**32 - 1))


@plan.step
def check_bounds(packed: Packed, queries: int, keys: int) -> None:
    """On the device. Kernels trust their bounds, and the host cannot read them without waiting."""
    sides = [(packed.cu_queries, packed.longest_query, queries), (packed.cu_keys, packed.longest_key, keys)]
    for cu_seqlens, longest, tokens in sides[:1] if packed.cu_keys is packed.cu_queries else sides:
        lengths = cu_seqlens.diff()
        fits = (lengths.clamp(0, longest or tokens) == lengths).all() & (cu_seqlens[0] == 0)
        message = "cu_seqlens must start at 0, rise by at most max_seqlen, and end within the tokens."
        assert_async(fits & (cu_seqlens[-1] <= tokens), message)


def locate(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each row's document, and its place there. Rows after the end count as the last document's."""
    index = torch.arange(tokens, device=cu_seqlens.device)
    document = torch.bucketize(index, cu_seqlens[1:-1].long().contiguous(), right=True)
    return document, index - cu_seqlens[document]
