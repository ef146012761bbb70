"""Reads Transformer Engine's ways of describing masks and sequence lengths."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.functional.attention_arguments import (
    Lengths,
    batch_and_tokens,
    check_boolean,
    check_offsets,
    check_window,
    entry_lengths,
)
from distfp8.functional.inputs import check_choice
from distfp8.kernels.attention.padding import Packing

AttentionMask = Tensor | Sequence[Tensor] | None

_MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
_SPELLINGS = {
    "causal,padding": "padding_causal",
    "padding,causal": "padding_causal",
    "causal_padding": "padding_causal",
}


class MaskType(NamedTuple):
    name: str
    padding: bool
    left: int
    right: int
    bottom_right: bool

    @staticmethod
    def of(attn_mask_type: str, window_size: Sequence[int] | None, bottom_right_diagonal: bool | None) -> "MaskType":
        """A causal type limits the window's right side to 0, and one that names the bottom right keeps it."""
        name = _SPELLINGS.get(attn_mask_type, attn_mask_type)
        check_choice("attn_mask_type", name, _MASK_TYPES)
        left, right = (-1, -1) if window_size is None else check_window("window_size", window_size)
        if "causal" in name:
            return MaskType(name, "padding" in name, left, 0, "bottom_right" in name or bool(bottom_right_diagonal))
        right = -1 if left == -1 and right == 0 else right
        return MaskType(name, "padding" in name, left, right, bottom_right_diagonal is None or bottom_right_diagonal)

    def padded(self) -> "MaskType":
        return MaskType(self.name, True, self.left, self.right, self.bottom_right)


def _documents(tensor: Tensor, qkv_format: str, given: Lengths, entries: int | None) -> tuple[Packing, int]:
    name, padded = f"cu_seqlens_{given.side}", given.cu_seqlens_padded
    cu_seqlens = check_offsets(name, given.cu_seqlens, tensor.device, entries)
    if padded is not None:
        padded = check_offsets(f"{name}_padded", padded, tensor.device, cu_seqlens.shape[0])
    tokens = batch_and_tokens(tensor, qkv_format)[1]
    return Packing.of_documents(cu_seqlens, padded, tokens), given.longest(0 if qkv_format == "thd" else tokens)


def _batch(tensor: Tensor, qkv_format: str, attention_mask: object, given: Lengths) -> tuple[Packing, int]:
    """Given both, an entry's tokens are the first so many that the mask leaves."""
    (batch, tokens), padding = batch_and_tokens(tensor, qkv_format), None
    if given.cu_seqlens is None or attention_mask is not None:
        meaning = f"True at padding (a pair of them for cross-attention), or pass cu_seqlens_{given.side}"
        mask = check_boolean("attention_mask", attention_mask, (batch, 1, 1, tokens), meaning)
        padding = mask.to(tensor.device).expand(batch, 1, 1, tokens)[:, 0, 0]
    if given.cu_seqlens is not None:
        lengths = entry_lengths(given, batch, tokens, tensor.device)[:, None]
        message = f"distfp8: cu_seqlens_{given.side} must rise, by at most an entry's tokens. 'thd' packs longer ones."
        assert_async((lengths.clamp(0, tokens) == lengths).all(), message)
        late = torch.arange(tokens, device=tensor.device) if padding is None else (~padding).cumsum(1) - 1
        padding = late >= lengths if padding is None else padding | (late >= lengths)
    assert padding is not None
    return Packing.of_batch(padding, qkv_format == "sbhd"), tokens


def packings(
    q: Tensor,
    k: Tensor,
    qkv_format: str,
    mask: MaskType,
    attention_mask: AttentionMask,
    queries: Lengths,
    keys: Lengths,
) -> tuple[Packing, Packing, int, int]:
    """How to pack the queries and the keys, and a bound on each side's lengths, or 0."""
    if mask.name == "arbitrary":
        raise ValueError("attn_mask_type='arbitrary' needs qkv_format='sbhd' or 'bshd', not 'thd'.")
    is_pair = isinstance(attention_mask, tuple | list) and len(attention_mask) == 2
    masks = attention_mask if is_pair and attention_mask is not None else (attention_mask, attention_mask)
    if documents := qkv_format == "thd" or queries.in_one_row(batch_and_tokens(q, qkv_format)[0]):
        query_packing, longest_query = _documents(q, qkv_format, queries, None)
    else:
        query_packing, longest_query = _batch(q, qkv_format, masks[0], queries)
    described = keys.cu_seqlens is not None or keys.cu_seqlens_padded is not None or is_pair
    repeated = keys.cu_seqlens is queries.cu_seqlens and keys.cu_seqlens_padded is queries.cu_seqlens_padded
    if q.shape[:-2] == k.shape[:-2] and (not described or (repeated and not is_pair)):
        return query_packing, query_packing, longest_query, longest_query
    if documents:
        key_packing, longest_key = _documents(k, qkv_format, keys, query_packing.cu_seqlens.shape[0])
    else:
        key_packing, longest_key = _batch(k, qkv_format, masks[1], keys)
    return query_packing, key_packing, longest_query, longest_key
