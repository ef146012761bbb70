"""Lays a call's tokens out as the attention block takes them: as they are, packed, or split among ranks."""

from torch import Tensor

from distfp8.attention.inputs import Prepared
from distfp8.attention.masks import arbitrary_mask, packings
from distfp8.attention.split import split_of
from distfp8.attention.visible import Setting, Visible
from distfp8.functional.attention_call import AttentionCall, AttentionConfig


def prepare(setting: Setting, v: Tensor, visible: Visible, scale: float, dropout: float, stream: int) -> Prepared:
    """`stream` is that of dropout."""
    (q, k, qkv_format), (mask, padding, query_lengths, key_lengths, hidden, matters) = setting[:3], visible

    def config(sequence_first: bool, paired: bool = False, longest: tuple[int, int] = (0, 0)) -> AttentionConfig:
        window = (mask.left, mask.right, 1 if mask.bottom_right else 0)
        return AttentionConfig(1 if sequence_first else 0, *window, 1 if paired else 0, *longest, stream)

    if setting.split:
        split = split_of(q, k, qkv_format, mask, query_lengths, key_lengths, setting.layout, setting.groups)
        if packed := qkv_format == "thd" or (setting.layout is None and mask.padding):
            q, k, v = ((t.transpose(0, 1) if qkv_format == "sbhd" else t).flatten(0, -3)[None] for t in (q, k, v))
        applied = split.applied(config(qkv_format == "sbhd" and not packed), setting.groups)
        layer = setting.layer if setting.groups.workspaces else None
        call = AttentionCall(q, k, v, applied, scale, dropout, None, *split.offsets, layer, matters)
        return Prepared(call, qkv_format, packed)
    if qkv_format != "thd" and not mask.padding:
        hidden = arbitrary_mask(padding, q, k, qkv_format) if mask.name == "arbitrary" else hidden
        call = AttentionCall(q, k, v, config(qkv_format == "sbhd"), scale, dropout, hidden, matters=matters)
        return Prepared(call, qkv_format)

    queries, keys, longest_query, longest_key = packings(q, k, qkv_format, mask, padding, query_lengths, key_lengths)
    same = keys.cu_seqlens is queries.cu_seqlens
    packed_config = config(False, same or setting.same_tokens, (longest_query, longest_key))
    q, k, v = (side.pack(tensor.flatten(0, -3))[None] for side, tensor in ((queries, q), (keys, k), (keys, v)))
    for dim, side in ((2, queries), (3, keys)):
        if hidden is not None and side.order is not None and hidden.shape[dim] > 1:
            hidden = hidden.to(q.device).index_select(dim, side.order)
    bounds = (queries.cu_seqlens, None if same else keys.cu_seqlens)
    call = AttentionCall(q, k, v, packed_config, scale, dropout, hidden, *bounds, matters=matters)
    return Prepared(call, qkv_format, True, (queries, keys))
