"""Rotary position embeddings, with Transformer Engine's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from distfp8.attention import missing_layout
from distfp8.attention.masks import (
    FORMATS,
    Lengths,
    batch_and_tokens,
    check_offsets,
    entry_lengths,
    token_dim,
    whole_positions,
)
from distfp8.attention.split import check_layout
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.functional.split_heads import split
from distfp8.kernels.attention.padding import locate
from distfp8.kernels.rope import Angles, Parts
from distfp8.module.arguments import check_choice, check_sizes, default_device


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
            missing_layout.counting_tables.put(table, None)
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
    """Turn `t` by the angles `freqs`, [positions, 1, 1, width]. Channels past that width pass through.

    `start_positions` shifts each sequence. Under context parallelism `t` holds this rank's two chunks of each
    sequence, while `freqs` and `cu_seqlens` describe whole ones. A `layout` stands for `cu_seqlens`, `cp_size` and
    `cp_rank`. `fused` changes nothing.
    """
    if layout is None and cu_seqlens is None and start_positions is None:
        layout = missing_layout.for_rotation(t, freqs, tensor_format, cp_size)
    else:
        missing_layout.check_given(layout, t)
    angles = angles_for(t, freqs, tensor_format, cu_seqlens, cp_size, cp_rank, layout, start_positions)
    return split(t, Parts(1, token_dim(tensor_format), 1 if interleaved else 0, [t.shape[-2]]), [angles])[0]


def angles_for(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str,
    cu_seqlens: Tensor | None,
    cp_size: int,
    cp_rank: int,
    layout: SequenceLayout | None,
    starts: Tensor | None = None,
) -> Angles:
    """Checks the arguments of `apply_rotary_pos_emb`. Whole sequences that start at 0 need no work on the device."""
    _check(t, freqs, tensor_format, cp_size, cp_rank)
    table = freqs.to(t.device, torch.float64 if t.dtype == torch.float64 else torch.float32)
    tokens, rows = t.shape[token_dim(tensor_format)], table.shape[0]
    batch, lengths = batch_and_tokens(t, tensor_format)[0], Lengths("q", cu_seqlens, None, None)
    if layout is not None:
        _check_against(check_layout(layout), cu_seqlens, cp_size, cp_rank)
        positions = _laid_out(t, tokens, rows, layout, starts)
        if rows == tokens and (is_dynamo_compiling() or id(freqs) not in missing_layout.counting_tables):
            positions = _rows_of(table, positions)
    elif tensor_format == "thd" or lengths.in_one_row(batch):
        positions = _packed(tokens, check_offsets("cu_seqlens", cu_seqlens, t.device), cp_size, cp_rank, starts)
        starts = None
    else:
        if cu_seqlens is not None and cu_seqlens.numel() != batch + 1:  # each entry's length would move no position
            entry_lengths(lengths, batch, tokens, None)
        _check_dense(tokens, rows, cp_size)
        if cp_size == 1 and starts is None:
            return Angles(table, None)
        positions = whole_positions(torch.arange(tokens, device=t.device), tokens // 2, cp_size, cp_rank)
    if tensor_format == "thd":
        return Angles(table, positions)
    positions = positions[:, None]
    if starts is not None:
        positions = positions + _starts(starts, batch, t.device)
    return Angles(table, positions if tensor_format == "sbhd" else positions.t())


def _packed(tokens: int, offsets: Tensor, cp_size: int, cp_rank: int, starts: Tensor | None) -> Tensor:
    if cp_size > 1:
        torch._assert_async((offsets % (2 * cp_size) == 0).all(), "Pad cu_seqlens to multiples of 2 * cp_size.")
        offsets = offsets // cp_size
    document, place = locate(offsets, tokens)
    lengths = offsets.diff()[document]
    positions = place if cp_size == 1 else whole_positions(place, lengths // 2, cp_size, cp_rank)
    if starts is not None:
        positions = positions + _starts(starts, offsets.shape[0] - 1, offsets.device)[document]
    return positions * (place < lengths)


def _check_dense(tokens: int, rows: int, cp_size: int) -> None:
    if tokens * cp_size > rows:
        raise ValueError(
            f"freqs has {rows} positions, but whole sequences have {tokens * cp_size} tokens "
            f"(cp_size={cp_size}). Make the table at least that long, or pass the tokens' layout."
        )
    if cp_size > 1 and tokens % 2:
        raise ValueError(f"t has {tokens} tokens, not two equal chunks. Pad sequences to a multiple of {2 * cp_size}.")


def _check_against(layout: SequenceLayout, cu_seqlens: Tensor | None, cp_size: int, cp_rank: int) -> None:
    if cu_seqlens is not None:
        raise ValueError("layout already gives the lengths. Leave cu_seqlens out.")
    if cp_size > 1 and (cp_rank, cp_size) != (layout._rank, layout._size):
        raise ValueError(
            f"layout is for rank {layout._rank} of {layout._size}, but this call is context-parallel rank {cp_rank} of "
            f"{cp_size}. Give both the same group."
        )


def _laid_out(t: Tensor, tokens: int, rows: int, layout: SequenceLayout, starts: Tensor | None) -> Tensor:
    if starts is not None:
        raise ValueError("start_positions cannot be used with a layout. Offset the table of angles instead.")
    if tokens != layout.positions.shape[0]:
        raise ValueError(
            f"t has shape {list(t.shape)}, but this rank's part of the layout has {layout.local_length} tokens."
        )
    if layout._longest > rows:
        message = (
            f"freqs has {rows} positions, but the longest document has {layout._longest} tokens. "
            "Pass the table of whole documents, and leave it to the layout to pick each token's row."
        )
        if is_dynamo_compiling() or rows != tokens:
            raise ValueError(message)
        layout._groups.refuse(message)  # a rank with one more token may have enough rows
    return layout.positions.to(t.device)


def _rows_of(table: Tensor, positions: Tensor) -> Tensor:
    """Each token's row, in a table with as many rows as there are tokens. The host does not wait for it.

    The angles of `whole[positions]` rise and fall with the positions. A whole table's only rise, and positions that
    only rise within it are the rows themselves.
    """
    steps = table.detach().flatten(1).abs().diff(dim=0).sign()
    gathered = ((steps == positions.diff().sign()[:, None]) | (steps == 0)).all()
    return torch.where(gathered, torch.arange(positions.shape[0], device=positions.device), positions)


def _starts(start_positions: Tensor, batch: int, device: torch.device) -> Tensor:
    if start_positions.shape != (batch,) or start_positions.is_floating_point():
        raise ValueError(
            f"start_positions is {start_positions.dtype} {list(start_positions.shape)}. "
            f"Pass one integer for each of the {batch} sequences."
        )
    return start_positions.to(device)


def _check(t: Tensor, freqs: Tensor, tensor_format: str, cp_size: int, cp_rank: int) -> None:
    check_choice("tensor_format", tensor_format, FORMATS)
    if t.dim() != len(tensor_format):
        raise ValueError(f"t has shape {list(t.shape)}, but tensor_format={tensor_format!r} names other dimensions.")
    if freqs.dim() != 4 or freqs.shape[1:3] != (1, 1) or freqs.shape[3] % 2 or freqs.shape[3] > t.shape[-1]:
        raise ValueError(
            f"freqs has shape {list(freqs.shape)}. Pass [positions, 1, 1, width], "
            f"with an even width of at most {t.shape[-1]}."
        )
    if not 0 <= cp_rank < cp_size:
        raise ValueError(f"cp_rank={cp_rank} must be at least 0 and below cp_size={cp_size}.")
