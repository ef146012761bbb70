"""Lays a call's tokens out as attention takes them: as they are, packed, or split among context-parallel ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.attention.masks import packings
from distfp8.attention.visible import Setting, Visible
from distfp8.context_parallel.layout import check_layout
from distfp8.context_parallel.placement import ORDERS
from distfp8.functional.attention_arguments import (
    Lengths,
    Mask,
    batch_and_tokens,
    check_boolean,
    check_offsets,
    entry_lengths,
)
from distfp8.functional.attention_call import TWO_CHUNKS, split_fields
from distfp8.kernels.attention.padding import Packing


class Prepared(NamedTuple):
    qkv_format: str  # the caller's
    mask: Mask
    config: dict[str, Any]  # this and `fixed` are as `call_of` takes them
    fixed: dict[str, Any]
    moves: bool = False  # the tokens must first be packed into "thd"
    packings: tuple[Packing, Packing] | None = None  # of the queries and of the keys; None packs entry after entry

    def moved(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        if self.packings is None:
            return [(t.transpose(0, 1) if self.qkv_format == "sbhd" else t).flatten(0, -3) for t in (q, k, v)]
        queries, keys = self.packings
        return [side.pack(t.flatten(0, -3)) for side, t in ((queries, q), (keys, k), (keys, v))]

    def restored(self, out: Tensor, shape: Sequence[int]) -> Tensor:
        """To the `shape` of the caller's tokens."""
        if self.packings is None and self.qkv_format == "sbhd":
            return out.view(shape[1], shape[0], out.shape[-1]).transpose(0, 1).contiguous()
        return (out if self.packings is None else self.packings[0].unpack(out)).view(*shape, out.shape[-1])


def _mask(visible: Visible, *rest: Any) -> Mask:
    return Mask(False, (visible.mask.left, visible.mask.right), visible.mask.bottom_right, *rest)


def prepare(setting: Setting, visible: Visible) -> Prepared:
    q, qkv_format, matrix, fixed = setting.q, setting.qkv_format, visible.matrix, {"matters": visible.matters}
    if setting.split:
        return _split(setting, visible)
    if qkv_format != "thd" and not visible.mask.padding:
        if visible.mask.name == "arbitrary":
            matrix = check_boolean("attention_mask", visible.padding, setting.scores, "True where a key is hidden")
        matrix = None if matrix is None else matrix.to(q.device)
        return Prepared(qkv_format, _mask(visible, None, None, None, None, matrix), {}, fixed)
    queries, keys, *longest = packings(
        q, setting.k, qkv_format, visible.mask, visible.padding, visible.queries, visible.keys
    )
    for dim, side in ((2, queries), (3, keys)):
        if matrix is not None and side.order is not None and matrix.shape[dim] > 1:
            matrix = matrix.to(q.device).index_select(dim, side.order)
    same, moves = keys.cu_seqlens is queries.cu_seqlens, queries.order is not None or keys.order is not None
    mask = _mask(visible, queries.cu_seqlens, None if same else keys.cu_seqlens, *longest, matrix)
    config = {"paired": same or setting.same_tokens, "by_document": True}
    return Prepared(qkv_format, mask, config, fixed, moves, (queries, keys))


def _split(setting: Setting, visible: Visible) -> Prepared:
    (q, k, qkv_format, groups), mask = (setting.q, setting.k, setting.qkv_format, setting.groups), visible.mask
    queries, keys, order, multiple = visible.queries, visible.keys, TWO_CHUNKS, 1
    cu_queries = cu_keys = stored_queries = stored_keys = None
    packed = qkv_format == "thd" or (setting.layout is None and mask.padding)
    if mask.name == "arbitrary":
        raise NotImplementedError(
            "With a layout or context parallelism, distfp8 does not implement attn_mask_type='arbitrary'."
        )
    if setting.layout is not None:
        layout = check_layout(setting.layout, (groups.rank, groups.size))
        order, multiple, cu_queries = ORDERS.index(layout.order), layout.multiple_of, layout._offsets
        for side in (queries, keys):
            if side.cu_seqlens is not None or side.cu_seqlens_padded is not None:
                raise ValueError(
                    f"layout already gives the lengths. Leave cu_seqlens_{side.side} and its padded form out."
                )
    elif packed:
        if qkv_format != "thd" and queries.cu_seqlens is None:
            raise ValueError(
                f"Under context parallelism, attn_mask_type={mask.name!r} needs the whole sequences' lengths in "
                "cu_seqlens_q, or in a layout. An attention_mask cannot give them."
            )
        cu_queries, stored_queries = _offsets(q, qkv_format, queries, None, groups.size)
        if keys.cu_seqlens is not None or keys.cu_seqlens_padded is not None or q.shape[:-2] != k.shape[:-2]:
            cu_keys, stored_keys = _offsets(k, qkv_format, keys, cu_queries.shape[0], groups.size)
    config = split_fields(order, multiple, groups) | {"by_document": packed}
    fixed = {"cu_queries_padded": stored_queries, "cu_keys_padded": stored_keys, "matters": visible.matters}
    fixed["layer"] = setting.layer if groups.workspaces else None
    return Prepared(qkv_format, _mask(visible, cu_queries, cu_keys), config, fixed, packed and qkv_format != "thd")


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
