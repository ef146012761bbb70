"""From the projections' outputs to attention's: the split into heads, their norms and rotation, and the call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from distfp8.attention.dot_product import DotProductAttention
from distfp8.attention.masks import AttentionMask, token_dim
from distfp8.attention.rope import angles_for
from distfp8.context_parallel.groups import Groups
from distfp8.functional.attention_call import PendingTurn
from distfp8.functional.split_heads import are_learned, flattened, split, split_unturned
from distfp8.kernels.attention.quantized import can_turn
from distfp8.kernels.rope import Angles, Parts
from distfp8.module.base import untouched

Rotary = Tensor | tuple[Tensor, Tensor] | None


class Heads(NamedTuple):
    """How this rank's heads lie in the projections' outputs, and what happens to them before attention."""

    groups: int
    queries_per_group: int
    channels: int
    by_group: bool  # each group's queries, K and V lie together; otherwise all Q comes first, then K, then V
    qkv_format: str
    interleaved_pairs: bool  # of the channels that turn together
    norms: tuple[nn.Module, nn.Module] | None  # of Q and of K
    norms_first: bool  # before the rotation

    def parts(self, runs: int, heads: list[int]) -> Parts:
        return Parts(runs, token_dim(self.qkv_format), 1 if self.interleaved_pairs else 0, heads)

    def normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return (q, k) if self.norms is None else (self.norms[0](q), self.norms[1](k))

    def finished(self, q: Tensor, k: Tensor, angles: list[Angles]) -> Sequence[Tensor]:
        """Q and K, which are apart already, after their norms and rotation."""
        q, k = self.normed(q, k) if self.norms_first else (q, k)
        if angles:
            q = split(q, self.parts(1, [q.shape[-2]]), angles[:1])[0]
            k = split(k, self.parts(1, [k.shape[-2]]), angles[-1:])[0]
        return (q, k) if self.norms_first else self.normed(q, k)


def attend_mixed(
    core: nn.Module,
    mixed: Tensor,
    heads: Heads,
    cp: Groups,
    rotary: Rotary,
    mask: AttentionMask,
    attention: dict[str, Any],
) -> Tensor:
    """`core` is a `DotProductAttention`, or whatever the user has put in its place. `attention` has its keywords."""
    groups, queries = heads.groups, heads.groups * heads.queries_per_group
    mixed = mixed.unflatten(-1, (queries + 2 * groups, heads.channels))
    parts = heads.parts(groups if heads.by_group else 1, [queries, groups, groups])
    angles = [] if rotary is None else _angles([mixed], rotary, heads.qkv_format, cp, attention)
    if heads.norms is not None:
        q, k, v = split(mixed, parts, [] if heads.norms_first else angles)
        return core(*heads.finished(q, k, angles if heads.norms_first else []), v, mask, **attention)
    given = attention | {"attention_mask": mask}
    if angles and parts.are_views() and _core_can_turn(core, mixed, angles, heads.qkv_format, given):
        flat = flattened(angles)
        return core(*split_unturned(mixed, parts, flat), mask, _turn=PendingTurn(flat, parts.interleaved), **attention)
    return core(*split(mixed, parts, angles), mask, **attention)


def attend_across(
    core: nn.Module,
    q: Tensor,
    kv: Tensor,
    heads: Heads,
    cp: Groups,
    rotary: Rotary,
    mask: AttentionMask,
    attention: dict[str, Any],
) -> Tensor:
    """As `attend_mixed`, where K and V come from another sequence."""
    groups, channels = heads.groups, heads.channels
    q = q.unflatten(-1, (groups * heads.queries_per_group, channels))
    if heads.by_group:
        k, v = kv.unflatten(-1, (groups, 2, channels)).unbind(-2)
    else:
        k, v = kv.unflatten(-1, (2, groups, channels)).unbind(-3)
    angles = [] if rotary is None else _angles([q, k], rotary, heads.qkv_format, cp, attention)
    return core(*heads.finished(q, k, angles), v, mask, **attention)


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
    held: list[Tensor], rotary: Tensor | tuple[Tensor, Tensor], qkv_format: str, cp: Groups, attention: dict[str, Any]
) -> list[Angles]:
    """Q's and K's, or one for both. They are `held` in one tensor, or in one each."""
    tables = (rotary, rotary) if isinstance(rotary, Tensor) else rotary
    queries, keys = _offsets("q", attention), _offsets("kv", attention)
    offsets = [queries, queries if keys is None and held[0].shape[:-2] == held[-1].shape[:-2] else keys]
    sides = 1 if len(held) == 1 and tables[0] is tables[1] and offsets[0] is offsets[1] else 2
    layout = attention.get("layout")
    return [angles_for(held[-i], tables[i], qkv_format, offsets[i], cp.size, cp.rank, layout) for i in range(sides)]


def _offsets(side: str, attention: dict[str, Any]) -> Tensor | None:
    padded = attention.get(f"cu_seqlens_{side}_padded")
    return attention.get(f"cu_seqlens_{side}") if padded is None else padded
