"""From the QKV projection's output to attention's: the split into heads, their rotation, and the call."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from distfp8.blocks.attention_call import PendingTurn
from distfp8.blocks.rope import are_learned, flattened, split, split_unturned
from distfp8.context_parallel.groups import Groups
from distfp8.layers.attention import DotProductAttention
from distfp8.layers.attention_masks import AttentionMask
from distfp8.layers.base import untouched
from distfp8.layers.rope import angles_for, token_dim
from distfp8.ops.attention.quantized import can_turn
from distfp8.ops.rope import Angles, Parts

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
    groups, queries = heads.groups, heads.groups * heads.queries_per_group
    mixed = mixed.unflatten(-1, (queries + 2 * groups, heads.channels))
    pairs = 1 if heads.interleaved_pairs else 0
    parts = Parts(groups if heads.by_group else 1, token_dim(heads.qkv_format), pairs, [queries, groups, groups])
    angles = [] if rotary is None else _angles(mixed, rotary, heads.qkv_format, cp, attention)
    if angles and parts.are_views() and _core_can_turn(core, mixed, angles, heads.qkv_format, attention):
        flat = flattened(angles)
        return core(*split_unturned(mixed, parts, flat), mask, _turn=PendingTurn(flat, pairs), **attention)
    return core(*split(mixed, parts, angles), mask, **attention)


def _core_can_turn(
    core: nn.Module, mixed: Tensor, angles: list[Angles], qkv_format: str, attention: dict[str, Any]
) -> bool:
    """FP8 attention can turn Q and K as it quantizes them, provided that nothing else gets to see them unturned."""
    if not untouched(core, DotProductAttention):
        return False
    assert isinstance(core, DotProductAttention)
    return (
        core.qkv_format == qkv_format
        and attention.get("qkv_format") in (None, qkv_format)
        and core._quantizes_in_order(mixed, attention)
        and all([can_turn(mixed.dtype, each.table.shape[3]) for each in angles])
        and not are_learned(angles)
    )


def _angles(
    mixed: Tensor, rotary: Tensor | tuple[Tensor, Tensor], qkv_format: str, cp: Groups, attention: dict[str, Any]
) -> list[Angles]:
    """Q's and K's, or one for both."""
    tables = (rotary, rotary) if isinstance(rotary, Tensor) else rotary
    offsets = [_offsets(side, attention) if qkv_format == "thd" else None for side in ("q", "kv")]
    sides = 1 if tables[0] is tables[1] and offsets[0] is offsets[1] else 2
    layout = attention.get("layout")
    return [angles_for(mixed, tables[i], qkv_format, offsets[i], cp.size, cp.rank, layout) for i in range(sides)]


def _offsets(side: str, attention: dict[str, Any]) -> Tensor | None:
    padded = attention.get(f"cu_seqlens_{side}_padded")
    return attention.get(f"cu_seqlens_{side}") if padded is None else padded
