"""Lays a call's tokens out as attention takes them: as they are, packed, or split among context-parallel ranks.

Padding is moved behind the last real token, where attention neither reads it nor gives it a gradient. The host reads
no length for that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.attention.visible import Setting, Visible
from distfp8.context_parallel.layout import check_layout
from distfp8.context_parallel.placement import ORDERS
from distfp8.export import traced_for_onnx
from distfp8.functional import attention_arguments as arguments
from distfp8.functional.attention_arguments import Lengths, Mask
from distfp8.functional.attention_call import TWO_CHUNKS, split_fields
from distfp8.functional.inputs import distinct
from distfp8.kernels.attention.operands import locate
from distfp8.kernels.attention.packing import moved_rows, packing_order


class _Moved(torch.autograd.Function):
    """`moved_rows`, whose transpose is the way back."""

    @staticmethod
    def forward(ctx: Any, cu_seqlens: Tensor, there: Tensor, back: Tensor, how: Any, *tensors: Tensor) -> Any:
        ctx.save_for_backward(back, cu_seqlens)
        ctx.how = packs, before, after = how
        return tuple(moved_rows(there, cu_seqlens, list(tensors), packs, len(before), list(after)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (packs, before, after), (back, cu_seqlens) = ctx.how, ctx.saved_tensors
        return None, None, None, None, *moved_rows(back, cu_seqlens, list(grads), not packs, len(after), list(before))


class Packing(NamedTuple):
    cu_seqlens: Any  # None where `padding` gives the lengths of a batch's entries
    order: Tensor | None = None  # the stored row of each packed row; None if the rows are packed already
    inverse: Tensor | None = None
    padding: Tensor | None = None  # bool [batch, tokens], in place of those two: for ONNX no row moves

    @staticmethod
    def without(padding: Tensor, sequence_first: bool, cu_seqlens: Tensor | None = None) -> "Packing":
        if traced_for_onnx():
            return Packing(cu_seqlens, padding=padding)
        entries, order, inverse = packing_order(padding, sequence_first)
        return Packing(entries if cu_seqlens is None else cu_seqlens, order, inverse)

    @staticmethod
    def of_documents(cu_seqlens: Tensor, cu_seqlens_padded: Tensor | None, tokens: int) -> "Packing":
        """Document i is stored from row `cu_seqlens_padded[i]`."""
        if cu_seqlens_padded is None:
            return Packing(cu_seqlens)
        lengths = cu_seqlens.diff()
        fits = (lengths <= cu_seqlens_padded.diff()).all() & (cu_seqlens_padded[-2] + lengths[-1] <= tokens)
        assert_async(fits, "Each sequence of cu_seqlens must fit in its place in cu_seqlens_padded.")
        document, place = locate(cu_seqlens_padded, tokens)
        return Packing.without(((place < 0) | (place >= lengths[document]))[None], False, cu_seqlens)

    def pack(self, *tensors: Tensor) -> Sequence[Tensor]:
        """To [tokens, heads, head_dim]."""
        if self.order is None:
            return [t.flatten(0, -3) for t in tensors]
        how = True, tensors[0].shape[:-2], self.order.shape
        return _Moved.apply(self.cu_seqlens, self.order, self.inverse, how, *distinct(*tensors))

    def unpack(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        if self.order is None:
            return rows.view(*shape, rows.shape[-1])
        return _Moved.apply(self.cu_seqlens, self.inverse, self.order, (False, self.order.shape, shape), rows)[0]


def _documents(tensor: Tensor, qkv_format: str, given: Lengths, entries: int | None) -> tuple[Packing, int]:
    name, padded = f"cu_seqlens_{given.side}", given.cu_seqlens_padded
    cu_seqlens = arguments.check_offsets(name, given.cu_seqlens, tensor.device, entries)
    if padded is not None:
        padded = arguments.check_offsets(f"{name}_padded", padded, tensor.device, cu_seqlens.shape[0])
    tokens = arguments.batch_and_tokens(tensor, qkv_format)[1]
    return Packing.of_documents(cu_seqlens, padded, tokens), given.longest(0 if qkv_format == "thd" else tokens)


def _batch(tensor: Tensor, qkv_format: str, attention_mask: object, given: Lengths) -> tuple[Packing, int]:
    """Given both, an entry's tokens are the first so many that the mask leaves."""
    (batch, tokens), padding = arguments.batch_and_tokens(tensor, qkv_format), None
    if given.cu_seqlens is None or attention_mask is not None:
        meaning = f"True at padding (a pair of them for cross-attention), or pass cu_seqlens_{given.side}"
        mask = arguments.check_boolean("attention_mask", attention_mask, (batch, 1, 1, tokens), meaning)
        padding = mask.to(tensor.device).expand(batch, 1, 1, tokens).flatten(0, 2)
    if given.cu_seqlens is not None:
        lengths = arguments.entry_lengths(given, batch, tokens, tensor.device)[:, None]
        message = f"distfp8: cu_seqlens_{given.side} must rise, by at most an entry's tokens. 'thd' packs longer ones."
        assert_async((lengths.clamp(0, tokens) == lengths).all(), message)
        late = torch.arange(tokens, device=tensor.device) if padding is None else (~padding).cumsum(1) - 1
        padding = late >= lengths if padding is None else padding | (late >= lengths)
    assert padding is not None
    return Packing.without(padding, qkv_format == "sbhd"), tokens


def _packings(setting: Setting, visible: Visible) -> tuple[Packing, Packing, int, int]:
    """How to pack the queries and the keys, and a bound on each side's lengths, or 0."""
    q, k, qkv_format = setting.q, setting.k, setting.qkv_format
    attention_mask, queries, keys = visible.padding, visible.queries, visible.keys
    if visible.mask.name == "arbitrary":
        raise ValueError("attn_mask_type='arbitrary' needs qkv_format='sbhd' or 'bshd', not 'thd'.")
    is_pair = isinstance(attention_mask, tuple | list) and len(attention_mask) == 2
    masks = attention_mask if is_pair and attention_mask is not None else (attention_mask, attention_mask)
    if documents := qkv_format == "thd" or queries.in_one_row(arguments.batch_and_tokens(q, qkv_format)[0]):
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
        return [*queries.pack(q, k, v)] if queries is keys else [*queries.pack(q), *keys.pack(k, v)]

    def restored(self, out: Tensor, shape: Sequence[int]) -> Tensor:
        """To the `shape` of the caller's tokens."""
        if self.packings is None and self.qkv_format == "sbhd":
            return out.view(shape[1], shape[0], out.shape[-1]).transpose(0, 1).contiguous()
        return out.view(*shape, out.shape[-1]) if self.packings is None else self.packings[0].unpack(out, shape)


def _mask(visible: Visible, *rest: Any) -> Mask:
    return Mask(False, (visible.mask.left, visible.mask.right), visible.mask.bottom_right, *rest)


def prepare(setting: Setting, visible: Visible) -> Prepared:
    q, qkv_format, matrix, fixed = setting.q, setting.qkv_format, visible.matrix, {"matters": visible.matters}
    if setting.split:
        return _split(setting, visible)
    if qkv_format != "thd" and not visible.mask.padding:
        if visible.mask.name == "arbitrary":
            matrix = arguments.check_boolean(
                "attention_mask", visible.padding, setting.scores, "True where a key is hidden"
            )
        matrix = None if matrix is None else matrix.to(q.device)
        return Prepared(qkv_format, _mask(visible, None, None, None, None, matrix), {}, fixed)
    queries, keys, *longest = _packings(setting, visible)
    for dim, side in ((2, queries), (3, keys)):
        if matrix is not None and side.order is not None and matrix.shape[dim] > 1:
            matrix = matrix.to(q.device).index_select(dim, side.order)
    same, moves = keys.cu_seqlens is queries.cu_seqlens, queries.order is not None or keys.order is not None
    mask = _mask(visible, queries.cu_seqlens, None if same else keys.cu_seqlens, *longest, matrix)
    config = {"paired": same or setting.same_tokens, "by_document": True}
    fixed |= {"query_padding": queries.padding, "key_padding": keys.padding}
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
    batch, tokens = arguments.batch_and_tokens(tensor, qkv_format)
    if qkv_format != "thd" and not given.in_one_row(batch):
        entries = arguments.entry_lengths(given, batch, tokens * size, None).shape[0] + 1
        padded = torch.arange(entries, device="cpu") * (tokens * size)
    offsets = arguments.check_offsets(name, given.cu_seqlens, None, entries)
    return offsets, None if padded is None else arguments.check_offsets(
        f"{name}_padded", padded, None, offsets.shape[0]
    )
