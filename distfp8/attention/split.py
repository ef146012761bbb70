"""Reads how the tokens of a call of attention are split among context-parallel ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.attention.masks import Lengths, Mask, batch_and_tokens, check_offsets, entry_lengths
from distfp8.context_parallel.groups import Groups
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.context_parallel.placement import ORDERS
from distfp8.functional.attention_call import ALONE, TWO_CHUNKS, AttentionConfig


class Split(NamedTuple):
    """The offsets are an `AttentionCall`'s."""

    order: int
    multiple: int = 1
    offsets: tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None] = (None, None, None, None)

    def applied(self, config: AttentionConfig, groups: Groups) -> AttentionConfig:
        team, ring = (ALONE if level is None else level.handle for level in (groups.team, groups.ring))
        return AttentionConfig(*config[:8], self.order, self.multiple, team, ring, 1 if groups.at_once else 0)


def check_layout(layout: object) -> SequenceLayout:
    if not isinstance(layout, SequenceLayout):
        raise ValueError(f"layout is a {type(layout).__name__}. Pass a SequenceLayout.")
    return layout


def split_of(
    q: Tensor, k: Tensor, qkv_format: str, mask: Mask, queries: Lengths, keys: Lengths, layout: object, groups: Groups
) -> Split:
    if mask.name == "arbitrary":
        raise NotImplementedError(
            "With a layout or context parallelism, distfp8 does not implement attn_mask_type='arbitrary'."
        )
    if layout is not None:
        return _from_layout(check_layout(layout), queries, keys, groups)
    if qkv_format != "thd" and not mask.padding:
        return Split(TWO_CHUNKS)
    if qkv_format != "thd" and queries.cu_seqlens is None:
        raise ValueError(
            f"Under context parallelism, attn_mask_type={mask.name!r} needs the whole sequences' lengths in "
            "cu_seqlens_q, or in a layout. An attention_mask cannot give them."
        )
    cu_queries, stored_queries = _offsets(q, qkv_format, queries, None, groups.size)
    if keys.cu_seqlens is None and keys.cu_seqlens_padded is None and q.shape[:-2] == k.shape[:-2]:
        return Split(TWO_CHUNKS, 1, (cu_queries, None, stored_queries, None))
    cu_keys, stored_keys = _offsets(k, qkv_format, keys, cu_queries.shape[0], groups.size)
    return Split(TWO_CHUNKS, 1, (cu_queries, cu_keys, stored_queries, stored_keys))


def _from_layout(layout: SequenceLayout, queries: Lengths, keys: Lengths, groups: Groups) -> Split:
    for side in (queries, keys):
        if side.cu_seqlens is not None or side.cu_seqlens_padded is not None:
            raise ValueError(f"layout already gives the lengths. Leave cu_seqlens_{side.side} and its padded form out.")
    if (layout._rank, layout._size) != (groups.rank, groups.size):
        raise ValueError(
            f"layout is for rank {layout._rank} of {layout._size}, but this layer is context-parallel rank "
            f"{groups.rank} of {groups.size}. Give both the same group."
        )
    return Split(ORDERS.index(layout.order), layout.multiple_of, (layout._offsets, None, None, None))


def _offsets(
    tensor: Tensor, qkv_format: str, given: Lengths, entries: int | None, size: int
) -> tuple[Tensor, Tensor | None]:
    """Left where they are, since the host reads them. A padded batch is stored entry by entry."""
    name, padded = f"cu_seqlens_{given.side}", given.cu_seqlens_padded
    batch, tokens = batch_and_tokens(tensor, qkv_format)
    if qkv_format != "thd" and not given.in_one_row(batch):
        entries = entry_lengths(given, batch, tokens * size, None).shape[0] + 1
        padded = torch.arange(entries, device="cpu") * (tokens * size)
    offsets = check_offsets(name, given.cu_seqlens, None, entries)
    return offsets, None if padded is None else check_offsets(f"{name}_padded", padded, None, offsets.shape[0])
