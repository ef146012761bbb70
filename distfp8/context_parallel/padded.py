"""Transformer Engine's way to split packed documents: pad each to a multiple of 2C, and take two of its chunks."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.context_parallel.groups import Group, Groups
from distfp8.context_parallel.placement import place_padded
from distfp8.kernels.attention.rows import Rows, counting


def read_offsets(name: str, offsets: Tensor) -> tuple[int, ...]:
    """On a GPU this waits. Nothing is remembered, since a broadcast changes a tensor without a trace."""
    if offsets.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"The host must read {name}, which a CUDA graph cannot repeat. Pass it on the CPU.")
    values = offsets.tolist()
    if offsets.dim() != 1 or offsets.is_floating_point() or values[:1] != [0] or values != sorted(values):
        raise ValueError(f"{name}={values} must be integers that start at 0 and never fall.")
    return tuple(values)


def differences(offsets: Sequence[int]) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in itertools.pairwise(offsets))


def check_chunks(starts: Sequence[int], size: int) -> None:
    if odd := [length for length in differences(starts) if length % (2 * size)]:
        raise ValueError(
            f"A sequence is stored in {odd[0]} tokens, but {size} context-parallel ranks cut each in {2 * size} equal "
            f"chunks. Pad to multiples of {2 * size}, or use a SequenceLayout, which needs no padding."
        )


def _rounded_up(cu_seqlens: Tensor, multiple: int) -> tuple[tuple[int, ...], list[int]]:
    if not isinstance(multiple, int) or multiple < 1:
        raise ValueError(f"divisibility_factor={multiple!r} must be an integer above 0.")
    lengths = differences(read_offsets("cu_seqlens", cu_seqlens))
    return lengths, [-(-length // multiple) * multiple for length in lengths]


def pad_thd_sequences_for_cp(
    input_ids: Tensor,
    labels: Tensor,
    cu_seqlens: Tensor,
    divisibility_factor: int,
    padding_token_id: int = 0,
    padding_label_id: int = -100,
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens and labels, given as [t] or [1, t], with each sequence padded to a multiple; and their offsets."""
    lengths, stored = _rounded_up(cu_seqlens, divisibility_factor)
    starts = list(itertools.accumulate(stored, initial=0))
    rows = Rows(range(start, start + length) for start, length in zip(starts, lengths))

    def padded(name: str, tensor: Tensor, fill: int) -> Tensor:
        if tensor.shape not in ((rows.count,), (1, rows.count)):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but cu_seqlens describes {rows.count} tokens.")
        rows.put(whole := tensor.new_full((starts[-1],), fill), tensor.flatten(), 0)
        return whole

    tokens = padded("input_ids", input_ids, padding_token_id)
    return tokens, padded("labels", labels, padding_label_id), cu_seqlens.new_tensor(starts)


def generate_positional_ids_for_cp(
    cu_seqlens: Tensor, divisibility_factor: int, dtype: torch.dtype = torch.long
) -> Tensor:
    """Each token's place in its sequence, counted on through the padding."""
    _, stored = _rounded_up(cu_seqlens, divisibility_factor)
    lengths = torch.tensor(stored, dtype=torch.int64, device="cpu")
    return counting(torch.zeros_like(lengths), lengths).to(cu_seqlens.device, dtype)


def get_batch_on_this_cp_rank(
    cu_seqlens_padded: Tensor,
    input_ids_padded: Tensor | None,
    labels_padded: Tensor | None,
    position_ids_padded: Tensor | None,
    cp_group: Group = None,
    qvk_format: str = "thd",
) -> tuple[Tensor | None, ...]:
    """This rank's two chunks of each sequence, from [t, ...] or [batch, t, ...]. The default group is the world."""
    if qvk_format != "thd":
        raise ValueError(f"qvk_format={qvk_format!r} must be 'thd'. SequenceLayout.shard splits the other formats.")
    cp_group = dist.group.WORLD if cp_group is None else cp_group
    groups = Groups.of(cp_group, "a2a+p2p" if isinstance(cp_group, Sequence) else None)
    tensors = input_ids_padded, labels_padded, position_ids_padded
    if groups.size == 1:
        return tensors
    check_chunks(starts := read_offsets("cu_seqlens_padded", cu_seqlens_padded), groups.size)
    placement = place_padded(differences(starts), starts, groups.size, starts[-1] // groups.size)
    (rows,) = placement.in_whole(slice(groups.rank, groups.rank + 1))

    def shard(tensor: Tensor) -> Tensor:
        if dims := [dim for dim in (1, 0) if tensor.shape[dim : dim + 1] == (starts[-1],)]:
            return rows.take(tensor, dims[0])
        raise ValueError(
            f"A tensor has shape {list(tensor.shape)}, but cu_seqlens_padded describes {starts[-1]} tokens."
        )

    return tuple(None if tensor is None else shard(tensor) for tensor in tensors)
