"""Rotary position embeddings, with Transformer Engine's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from distfp8.attention import missing_layout
from distfp8.context_parallel import shards
from distfp8.context_parallel.groups import Groups
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.functional.attention_arguments import FORMATS, token_dim
from distfp8.functional.inputs import check_choice, check_sizes
from distfp8.functional.rope import angles_for, split
from distfp8.kernels.rope import Angles, Parts
from distfp8.module.arguments import default_device

Rotary = Tensor | tuple[Tensor, Tensor] | None


class RotaryPositionEmbedding(nn.Module):
    """Makes the table of angles. It stays FP32 whatever the model is cast to: BF16 cannot count past 256."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(dim=dim)
        self.dim = int(dim * rotary_percent)
        if not 0 < rotary_percent <= 1 or self.dim < 2 or self.dim % 2:
            raise ValueError(
                f"dim={dim} and rotary_percent={rotary_percent} turn {self.dim} channels. "
                f"Choose them to give an even number from 2 to {dim}."
            )
        if rotary_base <= 0:
            raise ValueError(f"rotary_base={rotary_base} must be above 0.")
        if seq_len_interpolation_factor is not None and not seq_len_interpolation_factor > 0:
            raise ValueError(f"seq_len_interpolation_factor={seq_len_interpolation_factor} must be above 0, or None.")
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base, self.interleaved = rotary_base, interleaved
        self.register_buffer("inv_freq", self._frequencies().to(default_device(None)))

    def _frequencies(self) -> Tensor:
        return 1.0 / self.rotary_base ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device="cpu") / self.dim)

    def reset_parameters(self) -> None:
        self.inv_freq = self._frequencies().to(self.inv_freq.device)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """Angles [max_seq_len, 1, 1, dim] of the positions from `offset`."""
        if max_seq_len < 0:
            raise ValueError(f"max_seq_len={max_seq_len} must be at least 0.")
        positions = torch.arange(max_seq_len, device=self.inv_freq.device).float() + offset
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None:
            positions = positions / (factor if trained is None else max(factor, max_seq_len / trained))
        angles = positions[:, None] * self.inv_freq.float()
        table = torch.stack([angles, angles], -1 if self.interleaved else -2).view(max_seq_len, 1, 1, self.dim)
        if not is_dynamo_compiling() and isinstance(offset, int) and not offset:
            shards.counting_tables.put(table, None)
        return table

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryPositionEmbedding":
        """Follow a move to another device, but neither a cast nor `to_empty`."""
        exact = self._frequencies() if self.inv_freq.is_meta else self.inv_freq
        super()._apply(fn, recurse)
        self.inv_freq = exact.to(self.inv_freq.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # A model that was cast before it was saved holds rounded frequencies, which stand for the exact ones.
        saved = state_dict.get(prefix + "inv_freq")
        if isinstance(saved, Tensor) and saved.dtype != torch.float32:
            exact = self._frequencies().to(saved.device)
            rounded = not saved.is_meta and torch.equal(saved, exact.to(saved.dtype))
            state_dict[prefix + "inv_freq"] = exact if rounded else saved.float()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
    *,
    layout: SequenceLayout | None = None,
) -> Tensor:
    """Rotate `t` by the angles `freqs`, [positions, 1, 1, width]. Channels past that width pass through.

    `start_positions` shifts each sequence. Under context parallelism `t` holds this rank's two chunks of each
    sequence, while `freqs` and `cu_seqlens` describe whole ones. A `layout` stands for `cu_seqlens`, `cp_size` and
    `cp_rank`. `fused` changes nothing.
    """
    if layout is None and cu_seqlens is None and start_positions is None:
        layout = missing_layout.for_rotation(t, freqs, tensor_format, cp_size)
    else:
        missing_layout.check_given(layout, t)
    check_choice("tensor_format", tensor_format, FORMATS)
    if t.dim() != len(tensor_format):
        raise ValueError(f"t has shape {list(t.shape)}, but tensor_format={tensor_format!r} names other dimensions.")
    if not 0 <= cp_rank < cp_size:
        raise ValueError(f"cp_rank={cp_rank} must be at least 0 and below cp_size={cp_size}.")
    angles = angles_for(t, t.shape[-1], freqs, tensor_format, cu_seqlens, cp_size, cp_rank, layout, start_positions)
    return split(t, Parts(1, token_dim(tensor_format), bool(interleaved), (t.shape[-2],)), [angles])[0]


def angles_of(
    q: Tensor, k: Tensor | None, head_dim: int, rotary: Rotary, qkv_format: str, cp: Groups, keywords: dict[str, Any]
) -> list[Angles]:
    """Q's and K's, or one for both, under `DotProductAttention`'s keywords. Without `k`, `q` holds both."""
    if rotary is None:
        return []
    if cp.workspaces:
        missing_layout.check_before_rotation(q, keywords, qkv_format, cp)
    tables, k = (rotary, rotary) if isinstance(rotary, Tensor) else rotary, q if k is None else k
    queries, keys = _offsets("q", keywords), _offsets("kv", keywords)
    same_tokens = q.shape[: len(qkv_format) - 2] == k.shape[: len(qkv_format) - 2]
    sides = [(q, tables[0], queries), (k, tables[1], queries if keys is None and same_tokens else keys)]
    sides = sides[:1] if same_tokens and tables[0] is tables[1] and queries is sides[1][2] else sides
    where = cp.size, cp.rank, keywords.get("layout")
    return [angles_for(t, head_dim, table, qkv_format, offsets, *where) for t, table, offsets in sides]


def _offsets(side: str, keywords: dict[str, Any]) -> Tensor | None:
    padded = keywords.get(f"cu_seqlens_{side}_padded")
    return keywords.get(f"cu_seqlens_{side}") if padded is None else padded
