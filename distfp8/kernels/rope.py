"""Splits a tensor's heads, or joins them, with rotary position embeddings on the way.

Each pair of channels (a, b) turns to (a cos - b sin, b cos + a sin), in FP32, and each channel has an angle of its own.
Tensors are [tokens, heads, channels], or have a batch before or after their tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.library import operation


class Angles(NamedTuple):
    table: Tensor  # [rows, 1, 1, width], at least FP32; channels past the width pass through
    positions: Tensor | None  # int64 rows, which broadcast to the tokens and batch; None counts the tokens from 0

    @staticmethod
    def of(flat: Sequence[Tensor | None]) -> list["Angles"]:
        """Several cross an operation's boundary end to end."""
        return [Angles(table, positions) for table, positions in zip(flat[::2], flat[1::2]) if table is not None]

    def for_tokens(self, t: Tensor, token_dim: int) -> Tensor:
        """Broadcasts to the channels of `t` that turn."""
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


class Turns(NamedTuple):
    """Cosines and sines for a kernel that turns heads as it reads them. FP16 halves what it must fetch, and is finer
    than the rounding of a BF16 result."""

    table: Tensor  # [batch or 1, tokens, 2, width]
    interleaved: bool

    @staticmethod
    def of(angles: Angles, t: Tensor, interleaved: bool) -> "Turns":
        """`t` and the positions have the batch first."""
        shape = (1, t.shape[1]) if angles.positions is None else angles.positions.shape
        if not native.runs_kernels(t):
            chosen = angles.for_tokens(t, 1).view(*shape, 1, angles.table.shape[3])
            return Turns(torch.cat([chosen.cos(), chosen.sin()], 2).half(), interleaved)
        table = t.new_empty((*shape, 2, angles.table.shape[3]), dtype=torch.float16)
        native.kernels.tabulate_turns(angles.for_kernels(1), *shape, table.data_ptr(), native.stream(t))
        return Turns(table, interleaved)

    def applied(self, t: Tensor) -> Tensor:
        """In FP32."""
        cos, sin = self.table.float().chunk(2, 2)
        return rotate_reference(t.float(), cos, sin, self.interleaved)

    def for_kernels(self) -> tuple[int, int, int, bool]:
        table = self.table
        return table.data_ptr(), 0 if table.shape[0] == 1 else table.stride(0), table.shape[3], self.interleaved


class Parts(NamedTuple):
    """Q, K and V, or one tensor alone, in `groups` equal runs of heads that each have a share of every part."""

    groups: int
    token_dim: int
    interleaved: int  # pairs are neighbours, not half the width apart
    heads: Sequence[int]

    @staticmethod
    def of(flat: Sequence[int]) -> "Parts":
        return Parts(flat[0], flat[1], flat[2], flat[3:])

    def flat(self) -> list[int]:
        return [self.groups, self.token_dim, self.interleaved, *self.heads]

    def are_views(self) -> bool:
        return self.groups == 1 or self.heads[0] == self.groups

    def cut(self, mixed: Tensor) -> list[Tensor]:
        if self.groups == 1:
            return list(mixed.split_with_sizes(self.heads, -2))
        shares = [heads // self.groups for heads in self.heads]
        return [part.flatten(-3, -2) for part in mixed.unflatten(-2, (self.groups, sum(shares))).split(shares, -2)]


def _pairs(tensor: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = tensor.shape[-1] // 2
    return (tensor[..., 0::2], tensor[..., 1::2]) if interleaved else (tensor[..., :half], tensor[..., half:])


def rotate_reference(t: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool = False) -> Tensor:
    width = cos.shape[-1]
    turning = t[..., :width].to(cos.dtype)
    (a, b), (sin_a, sin_b) = _pairs(turning, interleaved), _pairs(sin, interleaved)
    crossed = [b * sin_b, a * -sin_a] if transposed else [b * -sin_a, a * sin_b]
    turned = (turning * cos + torch.stack(crossed, -1 if interleaved else -2).flatten(-2)).to(t.dtype)
    return turned if width == t.shape[-1] else torch.cat([turned, t[..., width:]], -1)


def _turned(tensors: list[Tensor], parts: Parts, angles: list[Angles], transposed: bool) -> list[Tensor]:
    if not angles:
        return tensors
    chosen = [each.for_tokens(tensors[0], parts.token_dim) for each in angles]
    turns = [(each.cos(), each.sin()) for each in chosen]
    pairs = zip(tensors, (turns[0], turns[-1]))
    return [rotate_reference(t, *turn, bool(parts.interleaved), transposed) for t, turn in pairs] + tensors[2:]


def split_reference(mixed: Tensor, parts: Parts, angles: list[Angles]) -> list[Tensor]:
    """Autograd can follow it, also to the angles."""
    return _turned(parts.cut(mixed), parts, angles, False)


def join_reference(tensors: list[Tensor], parts: Parts, angles: list[Angles]) -> Tensor:
    turned = _turned(tensors, parts, angles, True)
    shares = [t.unflatten(-2, (parts.groups, t.shape[-2] // parts.groups)) for t in turned]
    return torch.cat(shares, -2).flatten(-3, -2)


def _strided(t: Tensor, heads: int) -> tuple[int, ...]:
    strides = t.stride()
    return t.data_ptr(), heads, strides[0], strides[1] if len(strides) == 4 else 0, strides[-2], strides[-1]


def _move(mixed: Tensor, tensors: list[Tensor], parts: Parts, angles: list[Angles], join: bool) -> None:
    shape = mixed.shape
    native.kernels.move_heads(
        (native.TYPES[mixed.dtype], shape[0], shape[1] if len(shape) == 4 else 1, shape[-1]),
        _strided(mixed, shape[-2]),
        parts.groups,
        list(map(_strided, tensors, parts.heads)),
        [each.for_kernels(parts.token_dim) for each in angles],
        bool(parts.interleaved),
        join,
        native.stream(mixed),
    )


def _empty_parts(mixed: Tensor, parts: list[int], *_: object) -> list[Tensor]:
    *tokens, _heads, channels = mixed.shape
    return [mixed.new_empty((*tokens, heads, channels)) for heads in parts[3:]]


def _empty_mixed(first: Tensor, _rest: list[Tensor], parts: list[int], *_: object) -> Tensor:
    *tokens, _heads, channels = first.shape
    return first.new_empty((*tokens, sum(parts[3:]), channels))


@operation(_empty_parts)
def split_heads(mixed: Tensor, parts: list[int], angles: list[Tensor | None]) -> list[Tensor]:
    """The `Parts`. The first two turn: by no `Angles`, by one for both, or each by its own."""
    tensors = _empty_parts(mixed, parts)
    if native.runs_kernels(mixed):
        _move(mixed, tensors, Parts.of(parts), Angles.of(angles), False)
        return tensors
    return list(map(Tensor.copy_, tensors, split_reference(mixed, Parts.of(parts), Angles.of(angles))))


@operation(_empty_mixed)
def join_heads(first: Tensor, rest: list[Tensor], parts: list[int], angles: list[Tensor | None]) -> Tensor:
    """The transpose of `split_heads`, and so its backward."""
    if not native.runs_kernels(first):
        return join_reference([first, *rest], Parts.of(parts), Angles.of(angles)).contiguous()
    mixed = _empty_mixed(first, rest, parts)
    _move(mixed, [first, *rest], Parts.of(parts), Angles.of(angles), True)
    return mixed
