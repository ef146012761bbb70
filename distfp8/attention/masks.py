"""Reads Transformer Engine's ways of describing masks and sequence lengths."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.attention.padding import Packing
from distfp8.module.arguments import check_choice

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
        """A causal type limits the window's right side to 0, and one that names the bottom right keeps it."""
        name = _SPELLINGS.get(attn_mask_type, attn_mask_type)
        check_choice("attn_mask_type", name, _MASK_TYPES)
        window = (-1, -1) if window_size is None else window_size
        if not (isinstance(window, tuple | list) and len(window) == 2 and all(_is_reach(side) for side in window)):
            raise ValueError(f"window_size={window_size!r} must be (left, right), each at least 0, or -1 for no limit.")
        left, right = window
        if "causal" in name:
            return Mask(name, "padding" in name, left, 0, "bottom_right" in name or bool(bottom_right_diagonal))
        right = -1 if left == -1 and right == 0 else right
        return Mask(name, "padding" in name, left, right, bottom_right_diagonal is None or bottom_right_diagonal)

    def padded(self) -> "Mask":
        return Mask(self.name, True, self.left, self.right, self.bottom_right)


def _is_reach(side: object) -> bool:
    return isinstance(side, int) and side >= -1


class Lengths(NamedTuple):
    """The arguments that give the lengths of the queries, or of the keys."""

    side: str  # "q" or "kv"
    cu_seqlens: Tensor | None
    cu_seqlens_padded: Tensor | None
    max_seqlen: int | None

    def in_one_row(self, batch: int) -> bool:
        """Whether these are of documents that a batch of one holds end to end, as thd does."""
        return batch == 1 and isinstance(self.cu_seqlens, Tensor) and self.cu_seqlens.numel() > 2


def fits(mask: Tensor, shape: Sequence[int]) -> bool:
    sizes = zip(mask.shape[::-1], shape[::-1])
    return mask.dim() <= len(shape) and all([size == 1 or size == full for size, full in sizes])


def _check_boolean(attention_mask: object, shape: tuple[int, ...], meaning: str) -> Tensor:
    if not isinstance(attention_mask, Tensor):
        given = "None" if attention_mask is None else f"a {type(attention_mask).__name__}"
    elif attention_mask.dtype != torch.bool or not fits(attention_mask, shape):
        given = f"{attention_mask.dtype} {list(attention_mask.shape)}"
    else:
        return attention_mask
    raise ValueError(f"attention_mask is {given}. Pass a bool tensor that broadcasts to {list(shape)}, {meaning}.")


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


def arbitrary_mask(attention_mask: AttentionMask, q: Tensor, k: Tensor, qkv_format: str) -> Tensor:
    batch, queries = batch_and_tokens(q, qkv_format)
    shape = (batch, q.shape[2], queries, batch_and_tokens(k, qkv_format)[1])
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
    other = ", or the tokens' SequenceLayout as layout" if offsets is None else ""
    raise ValueError(f"{name} is {given}. Pass an int32 tensor of {entries or 'batch + 1'} offsets, from 0{other}.")


def _documents(tensor: Tensor, qkv_format: str, given: Lengths, entries: int | None) -> tuple[Packing, int]:
    name, padded = f"cu_seqlens_{given.side}", given.cu_seqlens_padded
    cu_seqlens = check_offsets(name, given.cu_seqlens, tensor.device, entries)
    if padded is not None:
        padded = check_offsets(f"{name}_padded", padded, tensor.device, cu_seqlens.shape[0])
    tokens = batch_and_tokens(tensor, qkv_format)[1]
    longest = int(given.max_seqlen) if given.max_seqlen is not None else 0 if qkv_format == "thd" else tokens
    if longest < 0:
        raise ValueError(f"max_seqlen_{given.side}={longest} must be the longest sequence's length, or None.")
    return Packing.of_documents(cu_seqlens, padded, tokens), longest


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
        torch._assert_async((stored.diff() == tokens).all() | (stored == offsets).all(), message)
    return offsets.diff()


def _batch(tensor: Tensor, qkv_format: str, attention_mask: object, given: Lengths) -> tuple[Packing, int]:
    """Given both, an entry's tokens are the first so many that the mask leaves."""
    (batch, tokens), padding = batch_and_tokens(tensor, qkv_format), None
    if given.cu_seqlens is None or attention_mask is not None:
        meaning = f"True at padding (a pair of them for cross-attention), or pass cu_seqlens_{given.side}"
        mask = _check_boolean(attention_mask, (batch, 1, 1, tokens), meaning)
        padding = mask.to(tensor.device).expand(batch, 1, 1, tokens)[:, 0, 0]
    if given.cu_seqlens is not None:
        lengths = entry_lengths(given, batch, tokens, tensor.device)[:, None]
        message = f"distfp8: cu_seqlens_{given.side} must rise, by at most an entry's tokens. 'thd' packs longer ones."
        torch._assert_async((lengths.clamp(0, tokens) == lengths).all(), message)
        late = torch.arange(tokens, device=tensor.device) if padding is None else (~padding).cumsum(1) - 1
        padding = late >= lengths if padding is None else padding | (late >= lengths)
    assert padding is not None
    return Packing.of_batch(padding, qkv_format == "sbhd"), tokens


def packings(
    q: Tensor, k: Tensor, qkv_format: str, mask: Mask, attention_mask: AttentionMask, queries: Lengths, keys: Lengths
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
