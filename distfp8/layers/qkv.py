"""From the QKV projection's output to attention's: the split into heads, their rotation, and the call."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from distfp8.context_parallel.groups import Groups
from distfp8.layers.attention_masks import AttentionMask
from distfp8.layers.rope import apply_rotary_pos_emb

Rotary = Tensor | tuple[Tensor, Tensor] | None


class MixedHeads(NamedTuple):
    """How this rank's heads of Q, K and V lie in the projection's output."""

    groups: int
    queries_per_group: int
    channels: int
    by_group: bool  # each group's queries, K and V lie together; otherwise all Q comes first, then K, then V
    qkv_format: str
    interleaved_pairs: bool  # of the channels that turn together


def attend_mixed(
    core: nn.Module,
    mixed: Tensor,
    heads: MixedHeads,
    cp: Groups,
    rotary: Rotary,
    mask: AttentionMask,
    attention: dict[str, Any],
) -> Tensor:
    """`core` is a `DotProductAttention`, or whatever the user has put in its place. `attention` has its keywords."""
    groups, queries = heads.groups, heads.queries_per_group
    if heads.by_group:
        parts = mixed.unflatten(-1, (groups, queries + 2, heads.channels)).split([queries, 1, 1], dim=-2)
        q, k, v = (part.flatten(-3, -2) for part in parts)
    else:
        flat = mixed.unflatten(-1, (groups * (queries + 2), heads.channels))
        q, k, v = flat.split([groups * queries, groups, groups], dim=-2)
    if rotary is not None:
        tables = (rotary, rotary) if isinstance(rotary, Tensor) else rotary
        q, k = _rotate(q, tables[0], "q", heads, cp, attention), _rotate(k, tables[1], "kv", heads, cp, attention)
    return core(q, k, v, mask, **attention)


def _rotate(t: Tensor, table: Tensor, side: str, heads: MixedHeads, cp: Groups, attention: dict[str, Any]) -> Tensor:
    offsets = attention.get(f"cu_seqlens_{side}_padded")
    return apply_rotary_pos_emb(
        t,
        table,
        heads.qkv_format,
        interleaved=heads.interleaved_pairs,
        cu_seqlens=attention.get(f"cu_seqlens_{side}") if offsets is None else offsets,
        cp_size=cp.size,
        cp_rank=cp.rank,
        layout=attention.get("layout"),
    )
