"""Reads Transformer Engine's ways of describing masks and sequence lengths."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.layers.arguments import check_choice
from distfp8.ops.attention.padding import Packing

AttentionMask = Tensor | Sequence[Tensor] | None

FORMATS = ("sbhd", "bshd", "thd")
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


class Mask(NamedTuple):
    name: str
    padding: bool
    left: int
    right: int
    bottom_right: bool

    @staticmethod
    def of(attn_mask_type: str, window_size: Sequence[int] | None, bottom_right_diagonal: bool | None) -> "Mask":
        """As in Transformer Engine, the mask type alone decides whether, and along which diagonal, it is causal."""
        name = _SPELLINGS.get(attn_mask_type, attn_mask_type)
        check_choice("attn_mask_type", name, _MASK_TYPES)
        window = (-1, -1) if window_size is None else window_size
        if not (isinstance(window, tuple | list) and len(window) == 2 and all(_is_reach(side) for side in window)):
            raise ValueError(f"window_size={window_size!r} must be (left, right), each at least 0, or -1 for no limit.")
        left, right = window
        if "causal" in name:
            return Mask(name, "padding" in name, left, 0, "bottom_right" in name)
        right = -1 if left == -1 and right == 0 else right
        return Mask(name, "padding" in name, left, right, bottom_right_diagonal is None or bottom_right_diagonal)


def _is_reach(side: object) -> bool:
    return isinstance(side, int) and side >= -1


class Lengths(NamedTuple):
    """The arguments that give the lengths of the queries, or of the keys."""

    side: str  # "q" or "kv"
    cu_seqlens: Tensor | None
    cu_seqlens_padded: Tensor | None
    max_seqlen: int | None


def _check_boolean(attention_mask: object, shape: tuple[int, ...], meaning: str) -> Tensor:
    if not isinstance(attention_mask, Tensor):
        given = "None" if attention_mask is None else f"a {type(attention_mask).__name__}"
    elif (
        attention_mask.dtype != torch.bool
        or attention_mask.dim() > len(shape)
        or any(size != 1 and size != full for size, full in zip(attention_mask.shape[::-1], shape[::-1]))
    ):
        given = f"{attention_mask.dtype} {list(attention_mask.shape)}"
    else:
        return attention_mask
    raise ValueError(f"attention_mask is {given}. Pass a bool tensor that broadcasts to {list(shape)}, {meaning}.")


def _batch_and_tokens(tensor: Tensor, qkv_format: str) -> tuple[int, int]:
    return tensor.shape[qkv_format.find("b")], tensor.shape[qkv_format.find("s")]


def arbitrary_mask(attention_mask: AttentionMask, q: Tensor, k: Tensor, qkv_format: str) -> Tensor:
    batch, queries = _batch_and_tokens(q, qkv_format)
    shape = (batch, q.shape[2], queries, _batch_and_tokens(k, qkv_format)[1])
    return _check_boolean(attention_mask, shape, "True where a key is hidden").to(q.device)


def check_offsets(name: str, offsets: object, device: torch.device | None, entries: int | None = None) -> Tensor:
    """Cumulative lengths, as int32 on `device` if one is given."""
    if not isinstance(offsets, Tensor):
        given = repr(offsets)
    elif (
        offsets.dtype not in (torch.int32, torch.int64)
        or offsets.dim() != 1
        or (offsets.shape[0] < 2 if entries is None else offsets.shape[0] != entries)
    ):
        given = f"{offsets.dtype} {list(offsets.shape)}"
    else:
        ready = device is None or (offsets.dtype == torch.int32 and offsets.device == device)
        return offsets if ready else offsets.to(device, torch.int32)
    raise ValueError(f"{name} is {given}. Pass an int32 tensor of {entries or 'batch + 1'} offsets, from 0.")


def _documents(tensor: Tensor, given: Lengths, entries: int | None) -> tuple[Packing, int]:
    name, padded = f"cu_seqlens_{given.side}", given.cu_seqlens_padded
    cu_seqlens = check_offsets(name, given.cu_seqlens, tensor.device, entries)
    if padded is not None:
        padded = check_offsets(f"{name}_padded", padded, tensor.device, cu_seqlens.shape[0])
    longest = 0 if given.max_seqlen is None else int(given.max_seqlen)
    if longest < 0:
        raise ValueError(f"max_seqlen_{given.side}={longest} must be the longest sequence's length, or None.")
    return Packing.of_documents(cu_seqlens, padded, tensor.shape[0]), longest


def _batch(tensor: Tensor, qkv_format: str, attention_mask: object, given: Lengths) -> tuple[Packing, int]:
    batch, tokens = _batch_and_tokens(tensor, qkv_format)
    if given.cu_seqlens is not None:
        lengths = check_offsets(f"cu_seqlens_{given.side}", given.cu_seqlens, tensor.device, batch + 1).diff()
        padding = torch.arange(tokens, device=tensor.device) >= lengths[:, None]
    else:
        meaning = f"True at padding (a pair of them for cross-attention), or pass cu_seqlens_{given.side}"
        mask = _check_boolean(attention_mask, (batch, 1, 1, tokens), meaning)
        padding = mask.to(tensor.device).expand(batch, 1, 1, tokens)[:, 0, 0]
    return Packing.of_batch(padding, qkv_format == "sbhd"), tokens


def packings(
    q: Tensor, k: Tensor, qkv_format: str, mask: Mask, attention_mask: AttentionMask, queries: Lengths, keys: Lengths
) -> tuple[Packing, Packing, int, int]:
    """How to pack the queries and the keys, and a bound on each side's lengths, or 0."""
    if mask.name == "arbitrary":
        raise ValueError("attn_mask_type='arbitrary' needs qkv_format='sbhd' or 'bshd', not 'thd'.")
    is_pair = isinstance(attention_mask, tuple | list) and len(attention_mask) == 2
    masks = attention_mask if is_pair and attention_mask is not None else (attention_mask, attention_mask)
    if qkv_format == "thd":
        query_packing, longest_query = _documents(q, queries, None)
    else:
        query_packing, longest_query = _batch(q, qkv_format, masks[0], queries)
    described = keys.cu_seqlens is not None or keys.cu_seqlens_padded is not None or is_pair
    repeated = keys.cu_seqlens is queries.cu_seqlens and keys.cu_seqlens_padded is queries.cu_seqlens_padded
    if q.shape[:-2] == k.shape[:-2] and (not described or (repeated and not is_pair)):
        return query_packing, query_packing, longest_query, longest_query
    if qkv_format == "thd":
        key_packing, longest_key = _documents(k, keys, query_packing.cu_seqlens.shape[0])
    else:
        key_packing, longest_key = _batch(k, qkv_format, masks[1], keys)
    return query_packing, key_packing, longest_query, longest_key
