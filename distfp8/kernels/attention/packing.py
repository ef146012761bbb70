"""Moves a padded batch's rows so that its real tokens come first, entry after entry, and moves them back."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.library import operation


def _empty(padding: Tensor, _sequence_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    order, places = (padding.new_empty(padding.numel(), dtype=torch.int64) for _ in range(2))
    return padding.new_empty(padding.shape[0] + 1, dtype=torch.int32), order, places


def packing_reference(padding: Tensor, sequence_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    places = padding.flatten().to(torch.uint8).argsort(stable=True).argsort().view(padding.shape)
    places = (places.t() if sequence_first else places).flatten()
    return F.pad((~padding).sum(1).cumsum(0), (1, 0)).int(), places.argsort(), places


@operation(_empty)
def packing_order(padding: Tensor, sequence_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The entries' offsets, the stored row of each packed one, and the packed row of each stored one.

    `padding` is bool [batch, tokens]. Stored rows are those of sbhd or bshd, with two dimensions flattened.
    """
    if not (padding.numel() and padding.is_cuda and native.has_kernels(padding.get_device())):
        return packing_reference(padding, sequence_first)
    padding, results = padding.contiguous(), _empty(padding, sequence_first)
    addresses = (each.data_ptr() for each in results)
    native.kernels.pack_tokens(padding.data_ptr(), *padding.shape, sequence_first, *addresses, native.stream(padding))
    return results


def _empty_moved(
    _index: Tensor, _ends: Tensor, tensors: list[Tensor], _packs: bool, dims: int, shape: list[int]
) -> Any:
    return [t.new_empty((*shape, *t.shape[dims:])) for t in tensors]


def _is_movable(rows: Tensor) -> bool:
    size = rows.itemsize
    aligned = not (rows.data_ptr() % 16 or rows.stride(0) * size % 16 or rows.shape[1] * size % 16)
    return aligned and rows.stride(1) == 1 and 0 < rows.nbytes < 1 << 35 and native.runs_kernels(rows)


@operation(_empty_moved)
def moved_rows(
    index: Tensor, cu_seqlens: Tensor, tensors: list[Tensor], packs: bool, dims: int, shape: list[int]
) -> list[Tensor]:
    """The rows at `index`, which lay along the first `dims` dimensions, along `shape`.

    Nothing depends on what packing puts in the padding, and unpacking must find zeros there. So the kernel reads
    none of it, and writes zeros.
    """
    results = _empty_moved(index, cu_seqlens, tensors, packs, dims, shape)
    sources = [t.reshape(len(index), math.prod(t.shape[dims:])) for t in tensors]
    if not all(map(_is_movable, sources)):
        for rows, result in zip(sources, results):
            torch.index_select(rows, 0, index, out=result.view(rows.shape))
        return results
    moves = [
        (rows.data_ptr(), result.data_ptr(), rows.stride(0) * rows.itemsize, rows.shape[1] * rows.itemsize)
        for rows, result in zip(sources, results)
    ]
    real = cu_seqlens.data_ptr() + (len(cu_seqlens) - 1) * cu_seqlens.stride(0) * cu_seqlens.itemsize
    native.kernels.move_rows(moves, index.data_ptr(), len(index), real, packs, native.stream(index))
    return results
