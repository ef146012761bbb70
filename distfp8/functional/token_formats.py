"""How tokens lie in a tensor, and the offsets and masks that go with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.functional.inputs import described

FORMATS = ("sbhd", "bshd", "thd")


def token_dim(tensor_format: str) -> int:
    return 1 if tensor_format == "bshd" else 0


def whole_positions(place: Tensor, chunk: Tensor | int, cp_size: int, cp_rank: int) -> Tensor:
    """From places in chunks `cp_rank` and `2 * cp_size - 1 - cp_rank`, laid end to end, to the whole sequence."""
    if cp_size == 1:
        return place
    return place + chunk * torch.where(place < chunk, cp_rank, 2 * cp_size - 2 - cp_rank)


def batch_and_tokens(tensor: Tensor, qkv_format: str) -> tuple[int, int]:
    if qkv_format == "thd":
        return 1, tensor.shape[0]
    return tensor.shape[qkv_format.find("b")], tensor.shape[qkv_format.find("s")]


def fits(mask: Tensor, shape: Sequence[int]) -> bool:
    sizes = zip(mask.shape[::-1], shape[::-1])
    return mask.dim() <= len(shape) and all([size == 1 or size == full for size, full in sizes])


def check_boolean(name: str, mask: object, shape: Sequence[int], meaning: str) -> Tensor:
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and fits(mask, shape):
        return mask
    raise ValueError(f"{name} is {described(mask)}. Pass a bool tensor that broadcasts to {list(shape)}, {meaning}.")


def check_offsets(name: str, offsets: Any, device: torch.device | None, entries: int | None = None) -> Tensor:
    """Cumulative lengths, as int32 on `device` if one is given."""
    integers = isinstance(offsets, Tensor) and offsets.dtype in (torch.int32, torch.int64) and offsets.dim() == 1
    if integers and (offsets.shape[0] >= 2 if entries is None else offsets.shape[0] == entries):
        ready = device is None or (offsets.dtype == torch.int32 and offsets.device == device)
        return offsets if ready else offsets.to(device, torch.int32)
    given = described(offsets) if isinstance(offsets, Tensor) else repr(offsets)
    other = ", or the tokens' SequenceLayout as layout" if offsets is None else ""
    raise ValueError(f"{name} is {given}. Pass an int32 tensor of {entries or 'batch + 1'} offsets, from 0{other}.")


class Lengths(NamedTuple):
    """The arguments that give the lengths of the queries, or of the keys."""

    side: str  # "q" or "kv"
    cu_seqlens: Tensor | None
    cu_seqlens_padded: Tensor | None
    max_seqlen: int | None

    def in_one_row(self, batch: int) -> bool:
        """Whether these are of documents that a batch of one holds end to end, as thd does."""
        return batch == 1 and isinstance(self.cu_seqlens, Tensor) and self.cu_seqlens.numel() > 2

    def of_side(self, side: str) -> "Lengths":
        return Lengths(side, self.cu_seqlens, self.cu_seqlens_padded, self.max_seqlen)

    def longest(self, otherwise: int) -> int:
        longest = otherwise if self.max_seqlen is None else int(self.max_seqlen)
        if longest < 0:
            raise ValueError(f"max_seqlen_{self.side}={longest} must be the longest sequence's length, or None.")
        return longest


def entry_lengths(given: Lengths, batch: int, tokens: int, device: torch.device | None) -> Tensor:
    """Of a padded batch whose entries have room for so many tokens."""
    name = f"cu_seqlens_{given.side}"
    if isinstance(given.cu_seqlens, Tensor) and batch > 1 and given.cu_seqlens.numel() > batch + 1:
        raise ValueError(
            f"{name} describes {given.cu_seqlens.numel() - 1} sequences, but the batch has {batch} entries. For packed "
            "documents use qkv_format='thd', or a SequenceLayout as layout if every entry has the same ones."
        )
    offsets = check_offsets(name, given.cu_seqlens, device, batch + 1)
    if given.cu_seqlens_padded is not None and given.cu_seqlens_padded is not given.cu_seqlens:
        stored = check_offsets(f"{name}_padded", given.cu_seqlens_padded, offsets.device, batch + 1)
        message = f"distfp8: {name}_padded must be where a batch's entries start. Use qkv_format='thd' for others."
        assert_async((stored.diff() == tokens).all() | (stored == offsets).all(), message)
    return offsets.diff()
