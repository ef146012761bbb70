"""What the backends demand of their operands, and how our kernels are told of a task: see csrc/attention/api.h."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.kernels import native
from distfp8.kernels.attention.task import Packed, Task
from userbuffers import plan

_VECTOR = 8  # 16-bit elements in the 16 bytes that the kernels load at once
_UNBOUNDED = 1 << 29


def width_of(*tensors: Tensor) -> int:
    """The channels that hold the widest in whole vectors."""
    return -(-max([x.shape[-1] for x in tensors]) // _VECTOR) * _VECTOR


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


def strides_like(x: Tensor, shape: Sequence[int]) -> list[int]:
    """Dense, in the order of its own."""
    strides, step = list(x.stride()), 1
    for _, size, dim in sorted(zip(strides, shape, range(len(shape)))):
        strides[dim], step = step, step * size
    return strides


def empty_like(x: Tensor, channels: int = 0) -> Tensor:
    """As torch's, which the libraries' results follow."""
    shape = *x.shape[:-1], channels or x.shape[-1]
    return x.new_empty_strided(shape, strides_like(x, shape))


def end_to_end(tensor: Tensor, tokens: int = 1) -> Tensor:
    """As a batch of one, joined along dimension `tokens`."""
    return tensor if len(tensor) == 1 else tensor.movedim(0, tokens - 1).flatten(tokens - 1, tokens)[None]


def as_batch(tensor: Tensor, batch: int, tokens: int = 1) -> Tensor:
    """Undoes `end_to_end`."""
    return tensor if len(tensor) == batch else tensor[0].unflatten(tokens - 1, (batch, -1)).movedim(tokens - 1, 0)


def visibility_and_dropout(task: Task) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    (low, high), packed, softmax = task
    low = -_UNBOUNDED if low is None else max(low, -_UNBOUNDED)
    high = _UNBOUNDED if high is None else min(high, _UNBOUNDED)
    documents: tuple[Any, ...] = (0, None, None, False)
    if packed:
        bounds = packed.cu_queries.contiguous(), packed.cu_keys.contiguous()
        documents = (len(bounds[0]) - 1, *bounds, packed.bottom_right)
    threshold, drawn = min(math.ceil(softmax.dropout * 2**32), 2**32 - 1), softmax.drawn
    return (low, high, *documents), (
        softmax.seed,
        threshold,
        native.address(drawn),
        drawn is not None and drawn.is_cuda,
    )


@plan.step
def _check_documents_reference(cu_seqlens: Tensor, longest: int, tokens: int) -> None:
    lengths = cu_seqlens.diff()
    fits = (lengths.clamp(0, longest) == lengths).all() & (cu_seqlens[0] == 0) & (cu_seqlens[-1] <= tokens)
    assert_async(fits, "cu_seqlens must start at 0, rise by at most max_seqlen, and end within the tokens.")


def check_bounds(packed: Packed, queries: int, keys: int) -> None:
    """On the device. Kernels trust their bounds, and the host cannot read them without waiting."""
    sides = [(packed.cu_queries, packed.longest_query, queries), (packed.cu_keys, packed.longest_key, keys)]
    same = packed.cu_keys is packed.cu_queries and sides[0][1:] == sides[1][1:]
    for cu_seqlens, longest, tokens in sides[:1] if same else sides:
        if cu_seqlens.is_cuda and native.has_kernels(cu_seqlens.get_device()):
            bounds = cu_seqlens.contiguous()
            limits = len(bounds) - 1, min(longest or tokens, tokens), tokens
            native.kernels.check_documents(bounds.data_ptr(), *limits, native.stream(bounds))
        else:
            _check_documents_reference(cu_seqlens, longest or tokens, tokens)


def locate(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each row's document, and its place there. Rows after the end count as the last document's."""
    index = torch.arange(tokens, device=cu_seqlens.device)
    document = torch.bucketize(index, cu_seqlens[1:-1].long().contiguous(), right=True)
    return document, index - cu_seqlens[document]
