"""Splits a tensor's heads, or joins them, with rotary position embeddings on the way.

Each pair of channels (a, b) becomes (a cos - b sin, b cos + a sin), in FP32, and each channel has an angle of its own.
Tensors are [tokens, heads, head_dim], or have a batch before or after their tokens.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels import native
from userbuffers import plan


class Angles(NamedTuple):
    table: Tensor  # [rows, 1, 1, width], at least FP32; channels past the width pass through
    positions: Tensor | None  # int64 rows, which broadcast to the tokens and batch; None counts the tokens from 0

    @staticmethod
    def of(flat: Sequence[Tensor | None]) -> list["Angles"]:
        """Several cross an operation's boundary end to end."""
        return [Angles(table, positions) for table, positions in zip(flat[::2], flat[1::2]) if table is not None]

    def for_tokens(self, t: Tensor, token_dim: int) -> Tensor:
        """Broadcasts to the channels of `t` that rotate."""
        table, width = self.table[:, 0], self.table.shape[3]
        if self.positions is not None:
            return table.index_select(0, self.positions.flatten()).view(*self.positions.shape, 1, width)
        rows = table[: t.shape[token_dim]]
        return rows[:, None] if t.dim() - token_dim == 4 else rows

    def for_kernels(self, token_dim: int) -> tuple[int, ...]:
        table, positions = self
        if positions is None:
            steps = [1 - token_dim, token_dim]
        else:
            steps = [0 if size == 1 else step for size, step in zip(positions.shape, positions.stride())] + [0]
        (rows, _, _, width), strides = table.shape, table.stride()
        return table.data_ptr(), rows, width, strides[0], strides[3], native.address(positions), steps[0], steps[1]


class RopeTable(NamedTuple):
    """Cosines and sines for a kernel that rotates heads as it reads them. FP16 halves what it must fetch, and is
    finer than the rounding of a BF16 result."""

    table: Tensor  # [batch or 1, tokens, 2, width]
    interleaved: bool

    @staticmethod
    def of(angles: Angles, t: Tensor, interleaved: bool) -> "RopeTable":
        """`t` and the positions have the batch first."""
        shape = (1, t.shape[1]) if angles.positions is None else angles.positions.shape
        empty = partial(t.new_empty, (*shape, 2, angles.table.shape[3]), dtype=torch.float16)
        if not native.runs_kernels(t):
            return RopeTable(plan.produce(empty, _table_reference, angles, t, tuple(shape)), interleaved)
        table = empty()
        native.kernels.tabulate_rope(angles.for_kernels(1), *shape, table.data_ptr(), native.stream(t))
        return RopeTable(table, interleaved)

    def applied(self, t: Tensor) -> Tensor:
        """In FP32."""
        cos, sin = self.table.float().chunk(2, 2)
        return rotate_reference(t.float(), cos, sin, self.interleaved)

    def for_kernels(self) -> tuple[int, int, int, bool]:
        table = self.table
        return table.data_ptr(), 0 if table.shape[0] == 1 else table.stride(0), table.shape[3], self.interleaved


def _table_reference(angles: Angles, t: Tensor, shape: tuple[int, ...]) -> Tensor:
    chosen = angles.for_tokens(t, 1).view(*shape, 1, angles.table.shape[3])
    return torch.cat([chosen.cos(), chosen.sin()], 2).half()


class Parts(NamedTuple):
    """Q, K and V, or one tensor alone, in `groups` equal runs of heads that each have a share of every part."""

    groups: int
    token_dim: int
    interleaved: bool  # pairs are neighbours, not half the width apart
    heads: Sequence[int]

    def alone(self, t: Tensor) -> "Parts":
        return Parts(1, self.token_dim, self.interleaved, (t.shape[-2],))

    def are_views(self) -> bool:
        return self.groups == 1 or self.heads[0] == self.groups

    def cut(self, mixed: Tensor) -> list[Tensor]:
        if self.groups == 1:
            return list(mixed.split_with_sizes(self.heads, -2))
        shares = [heads // self.groups for heads in self.heads]
        runs = mixed.unflatten(-2, (self.groups, sum(shares)))
        return [part.flatten(-3, -2) for part in runs.split_with_sizes(shares, -2)]


def _pairs(tensor: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = tensor.shape[-1] // 2
    return (tensor[..., 0::2], tensor[..., 1::2]) if interleaved else (tensor[..., :half], tensor[..., half:])


def rotate_reference(t: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool = False) -> Tensor:
    width = cos.shape[-1]
    rotating = t[..., :width].to(cos.dtype)
    (a, b), (sin_a, sin_b) = _pairs(rotating, interleaved), _pairs(sin, interleaved)
    crossed = [b * sin_b, a * -sin_a] if transposed else [b * -sin_a, a * sin_b]
    turned = (rotating * cos + torch.stack(crossed, -1 if interleaved else -2).flatten(-2)).to(t.dtype)
    return turned if width == t.shape[-1] else torch.cat([turned, t[..., width:]], -1)


def rotated(tensors: list[Tensor], parts: Parts, angles: list[Angles], transposed: bool) -> list[Tensor]:
    if not angles:
        return tensors
    chosen = [each.for_tokens(tensors[0], parts.token_dim) for each in angles]
    rotations = [(each.cos(), each.sin()) for each in chosen]
    pairs = zip(tensors, (rotations[0], rotations[-1]))
    return [rotate_reference(t, *rotation, parts.interleaved, transposed) for t, rotation in pairs] + tensors[2:]


def split_reference(mixed: Tensor, parts: Parts, angles: list[Angles]) -> list[Tensor]:
    """Autograd can follow it, also to the angles."""
    return rotated(parts.cut(mixed), parts, angles, False)


def join_reference(tensors: list[Tensor], parts: Parts, angles: list[Angles]) -> Tensor:
    turned = rotated(tensors, parts, angles, True)
    shares = [t.unflatten(-2, (parts.groups, t.shape[-2] // parts.groups)) for t in turned]
    return torch.cat(shares, -2).flatten(-3, -2)


def strided(t: Tensor, heads: int) -> tuple[int, ...]:
    strides = t.stride()
    steps = strides[0], strides[1] if len(strides) == 4 else 0, strides[-2], strides[-1]
    return t.data_ptr(), native.TYPES[t.dtype], heads, t.shape[-2] // max(heads, 1), *steps


def shape_of(t: Tensor) -> tuple[int, int, int]:
    return t.shape[0], t.shape[1] if t.dim() == 4 else 1, t.shape[-1]


def _move(mixed: Tensor, tensors: list[Tensor], parts: Parts, angles: list[Angles], join: bool) -> None:
    native.kernels.move_heads(
        shape_of(mixed),
        strided(mixed, mixed.shape[-2]),
        parts.groups,
        list(map(strided, tensors, parts.heads)),
        [each.for_kernels(parts.token_dim) for each in angles],
        parts.interleaved,
        join,
        native.stream(mixed),
    )


def empty_parts(mixed: Tensor, heads: Sequence[int]) -> list[Tensor]:
    return [mixed.new_empty((*mixed.shape[:-2], count, mixed.shape[-1])) for count in heads]


def empty_mixed(first: Tensor, heads: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return first.new_empty((*first.shape[:-2], sum(heads), first.shape[-1]), dtype=dtype)


def _split_copies(mixed: Tensor, parts: Parts, angles: list[Angles]) -> list[Tensor]:
    return list(map(Tensor.copy_, empty_parts(mixed, parts.heads), split_reference(mixed, parts, angles)))


def split_heads(mixed: Tensor, parts: Parts, angles: list[Angles]) -> list[Tensor]:
    """The parts, each dense. The first two rotate: by no `Angles`, by one for both, or each by its own."""
    empty = partial(empty_parts, mixed, parts.heads)
    if not native.runs_kernels(mixed):
        return plan.produce(empty, _split_copies, mixed, parts, angles)
    _move(mixed, tensors := empty(), parts, angles, False)
    return tensors


def can_sum(dtype: torch.dtype, head_dim: int, angles: list[Angles]) -> bool:
    """Whether the kernel joins sums to such a result."""
    return dtype.itemsize == 2 and all([n % 16 == 0 for n in (head_dim, *[each.table.shape[3] for each in angles])])


def in_packs(t: Tensor) -> bool:
    return t.stride(-1) == 1 and t.data_ptr() % 16 == 0 and all([step % 8 == 0 for step in t.stride()[:-1]])


def join_heads(tensors: list[Tensor], parts: Parts, angles: list[Angles], dtype: torch.dtype | None = None) -> Tensor:
    """The transpose of `split_heads`, and so its backward. The parts are rounded to `dtype`, if there is one.

    For a result that it `can_sum`, a part that the 16-bit attention kernel made may have adjacent heads to add up.
    """
    first, dtype = tensors[0], dtype or tensors[0].dtype
    if not (native.runs_kernels(first) and can_sum(dtype, first.shape[-1], angles) and all(map(in_packs, tensors))):
        tensors = [t.to(dtype) for t in tensors]
    empty = partial(empty_mixed, first, parts.heads, dtype)
    if not native.runs_kernels(tensors[0]):
        return plan.produce(empty, join_reference, tensors, parts, angles).contiguous()
    _move(mixed := empty(), tensors, parts, angles, True)
    return mixed
