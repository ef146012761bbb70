"""Routes lead from tokens to groups. Sorting them gives each a row, which takes its token's values; each token then
adds up its own rows. No step adds atomically, so the order of every sum is fixed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from distfp8.kernels import native
from distfp8.kernels.groups import Groups, in_kernels
from distfp8.kernels.matrix import QuantizedMatrix
from userbuffers import plan

MOST_PARTS = 4  # as in csrc/groups/api.h
_MOST_KEYS = 50_000  # whose counts fit in shared memory


def top_k_reference(x: Tensor, k: int) -> Tensor:
    return x.sort(stable=True, descending=True).indices[..., :k].contiguous()


def top_k(x: Tensor, k: int) -> Tensor:
    """The places of the k largest values along the last dimension, best first. They are distinct, even among NaNs, and
    ties go to the earliest, so a recompute or another device chooses alike."""
    if not (in_kernels(x) and x.dtype == torch.float32):
        return top_k_reference(x, k)
    rows, out = x.reshape(-1, x.shape[-1]).contiguous(), x.new_empty(*x.shape[:-1], k, dtype=torch.int64)
    native.kernels.top_k(rows, k, out.data_ptr(), native.stream(x))
    return out


class Keys(NamedTuple):
    """How routes are sorted. One whose index leads to none of the `groups` gets no row."""

    groups: int
    first: int = 0  # the index that leads to group 0
    span: int = 1  # so many indices lead to each group
    distinct: bool = False  # a token's further routes to one group get no row
    # Tokens come in equal slots. Counted round from `first_slot`, a group's part p ends at slot `part_ends[p]`.
    first_slot: int = 0
    part_ends: tuple[int, ...] = (1,)

    def for_kernels(self, index: Tensor) -> tuple[Any, ...]:
        groups = self.first, self.span, self.groups, self.distinct
        slots = index.shape[0] // self.part_ends[-1], self.first_slot, self.part_ends
        return index, index.dtype == torch.int64, *index.shape, *groups, *slots

    def of(self, index: Tensor) -> Tensor:
        """Each route's part of a group, or one past the last."""
        groups = (index.long() - self.first).div(self.span, rounding_mode="floor")
        counted = (index >= self.first) & (index < self.first + self.groups * self.span)
        if self.distinct:
            counted &= ~(groups[:, :, None] == groups[:, None]).tril(-1).any(2)
        slots, parts = self.part_ends[-1], len(self.part_ends)
        slot = (torch.arange(len(index), device=index.device) // max(1, len(index) // slots) - self.first_slot) % slots
        part = torch.bucketize(slot, torch.tensor(self.part_ends, device=index.device), right=True)
        return torch.where(counted, groups * parts + part[:, None], self.groups * parts).flatten()


class Counted(NamedTuple):
    counts: Tensor  # int32 [groups, parts]
    ranks: Tensor | None = None  # the kernels' own, for `place`
    starts: Tensor | None = None


class Placed(NamedTuple):
    """-1 stands for none. Rows are in the order of their groups, parts, tokens and routes."""

    route_rows: Tensor  # int32 [tokens, routes]
    row_tokens: Tensor  # int32
    row_weights: Tensor | None  # 0 where a row has no route


def _sorts(index: Tensor, keys: Keys) -> bool:
    return in_kernels(index) and keys.groups * len(keys.part_ends) <= _MOST_KEYS


def count_reference(index: Tensor, keys: Keys) -> Tensor:
    counts = torch.bincount(keys.of(index), minlength=keys.groups * len(keys.part_ends) + 1)
    return counts[:-1].view(keys.groups, -1).int()


def count(index: Tensor, keys: Keys) -> Counted:
    """`index` is contiguous int32 or int64 [tokens, routes]."""

    def empty() -> Tensor:
        return index.new_empty(keys.groups, len(keys.part_ends), dtype=int32)

    if not _sorts(index, keys):
        return Counted(plan.produce(empty, count_reference, index, keys))
    counts, ranks = empty(), index.new_empty(index.shape, dtype=int32)
    starts = counts.new_empty(counts.numel() * native.kernels.MOST_CHUNKS)
    addresses = ranks.data_ptr(), starts.data_ptr(), counts.data_ptr()
    native.kernels.count_routes(keys.for_kernels(index), *addresses, native.stream(index))
    return Counted(counts, ranks, starts)


def place_reference(index: Tensor, keys: Keys, weights: Tensor | None, rows: int, pitch: int) -> Placed:
    counts = count_reference(index, keys).flatten()
    found, routes = (each[: int(counts.sum())] for each in keys.of(index).sort(stable=True))
    places = torch.arange(len(routes), device=index.device)
    if pitch:
        places -= (counts.cumsum(0) - counts)[found]
        places = torch.where(places < pitch, places + found * pitch, rows)
    routes, places = routes[places < rows], places[places < rows]
    route_rows, row_tokens = (index.new_full((size,), -1, dtype=int32) for size in (index.numel(), rows))
    route_rows[routes], row_tokens[places] = places.int(), (routes // max(1, index.shape[1])).int()
    row_weights = None if weights is None else weights.new_zeros(rows).index_put_((places,), weights.flatten()[routes])
    return Placed(route_rows.view(index.shape), row_tokens, row_weights)


def place(index: Tensor, keys: Keys, counted: Counted, weights: Tensor | None, rows: int, pitch: int = 0) -> Placed:
    """Routes past `rows` get none. With a `pitch`, run r of the counts starts at row r * pitch, and has
    at most so many. `weights` are contiguous, and like `index`."""

    def empty() -> Placed:
        row_weights = None if weights is None else weights.new_empty(rows)
        return Placed(index.new_empty(index.shape, dtype=int32), index.new_empty(rows, dtype=int32), row_weights)

    if not _sorts(index, keys) or (weights is not None and weights.dtype != torch.float32):
        return plan.produce(empty, place_reference, index, keys, weights, rows, pitch)
    placed, addresses = empty(), map(native.address, (counted.ranks, counted.starts, counted.counts))
    to = placed.route_rows, placed.row_tokens, weights, placed.row_weights, rows, pitch
    native.kernels.place_routes(keys.for_kernels(index), *addresses, to, native.stream(index))
    return placed


def take_reference(x: Tensor, index: Tensor, fill: float = 0) -> Tensor:
    x = x.view(torch.uint8) if x.itemsize == 1 else x
    return torch.cat([x, x.new_full((1, *x.shape[1:]), fill)])[index.long()]


def _take_rows_reference(out: QuantizedMatrix, source: QuantizedMatrix, index: Tensor) -> None:
    fill = 0 if source.data.is_floating_point() else -1
    out.data.copy_(take_reference(source.data, index, fill).view(out.data.dtype))
    if source.block_height:
        assert out.scale_inv is not None and source.scale_inv is not None
        out.scale_inv.copy_(take_reference(source.scale_inv.t(), index, 1).t())


def rows_for_kernels(matrix: QuantizedMatrix) -> tuple[Any, ...]:
    data, scales, height = matrix
    return data, data.stride(0) * data.itemsize, *((scales, *scales.stride()) if height else (None, 0, 0))  # type: ignore[union-attr]


def take_rows(
    source: QuantizedMatrix, index: Tensor, groups: Groups | None = None, out: QuantizedMatrix | None = None
) -> QuantizedMatrix:
    """The rows at the int32 `index`, with their scales if each has its own. -1 gives zeros, or -1 in a matrix of
    integers. Rows outside any `groups` may be left out."""
    (data, scales, height), rows = source, index.shape[0]
    steps = scales.shape[0] if scales is not None and height else 0
    if out is None:
        scales = scales.new_empty(steps, rows) if scales is not None and height else scales
        out = QuantizedMatrix(data.new_empty(rows, data.shape[1]), scales, height)
    if not in_kernels(data):
        plan.call(_take_rows_reference, out, source, index)
        return out
    source, fill = source._replace(data=native.with_dense_rows(data)), 0 if data.dtype.is_floating_point else 0xFF
    where = index.data_ptr(), (None, 0, rows) if groups is None else groups.for_kernels()
    sizes = data.shape[1] * data.itemsize, steps
    native.kernels.take_rows(rows_for_kernels(source), *where, rows_for_kernels(out), *sizes, fill, native.stream(data))
    return out


def sum_routes_reference(
    out: Tensor, rows: Tensor, route_rows: Tensor, weights: Tensor | None, addend: Tensor | None
) -> None:
    dtype = torch.promote_types(out.dtype, torch.float32)
    total = torch.zeros_like(out, dtype=dtype) if addend is None else addend.to(dtype, copy=True)
    for j, index in enumerate(route_rows.unbind(1)):
        taken = take_reference(rows, index).to(dtype)
        total += taken if weights is None else taken * weights[:, j, None].where(index[:, None] >= 0, 0)
    out.copy_(total)


def sum_routes(
    rows: Tensor,
    route_rows: Tensor,
    weights: Tensor | None = None,
    addend: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, `addend` plus its routes' rows times their `weights`, summed in FP32 and rounded once. All but
    `rows` are contiguous, and `addend` is like the result."""
    out = rows.new_empty(route_rows.shape[0], rows.shape[1]) if out is None else out
    if not native.runs_kernels(rows) or (weights is not None and weights.dtype != torch.float32):
        plan.call(sum_routes_reference, out, rows, route_rows, weights, addend)
        return out
    routes = route_rows.data_ptr(), route_rows.shape[1], native.address(weights)
    native.kernels.sum_routes(native.with_dense_rows(rows), *routes, native.address(addend), out, native.stream(out))
    return out
