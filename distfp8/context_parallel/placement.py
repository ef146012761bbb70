"""Which rank holds which tokens of which document. Every rank derives it alone, from the documents' lengths.

It is all in arrays, since a batch may hold thousands of documents on dozens of ranks.
"""

import functools
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distfp8.kernels.attention.rows import Integers, Rows, Table

ORDERS = ("balanced", "contiguous")


def before(lengths: Integers, axis: int = -1) -> Integers:
    """The sum of the earlier ones."""
    return lengths.cumsum(axis, np.int32) - lengths


class Runs(NamedTuple):
    """A few runs of each document, in the order of their positions and in consecutive rows. Any may be empty."""

    positions: Integers  # [runs, ..., documents], of the first tokens
    lengths: Integers
    row: Integers  # [..., documents], of the first run

    @staticmethod
    def end_to_end(positions: Integers, lengths: Integers) -> "Runs":
        return Runs(positions, lengths, before(lengths.sum(0, np.int32)))

    def at(self, index: Any) -> "Runs":
        """Indexes the dimension after the runs."""
        return Runs(self.positions[:, index], self.lengths[:, index], self.row[index])

    @property
    def stops(self) -> Integers:
        return self.positions + self.lengths

    @property
    def rows(self) -> Integers:
        """Of each run's first token."""
        rows = [self.row]
        for length in self.lengths[:-1]:
            rows.append(rows[-1] + length)
        return np.stack(rows)

    def rows_of(self, positions: Integers) -> Integers:
        """Of tokens that are among these."""
        rows = np.broadcast_to(self.row, positions.shape).copy()
        for first, length in zip(self.positions, self.lengths):
            rows += np.minimum(np.maximum(positions - first, 0), length)
        return rows

    def joined(self) -> "Runs":
        """Of two runs: one where they touch, and the empty one last."""
        (early, late), (first, second) = self.positions, self.lengths
        absent = first == 0
        moved = second * (absent | (early + first == late))
        positions = np.stack([early + (late - early) * absent, late])
        return Runs(positions, np.stack([first + moved, second - moved]), self.row)


def rows_at(starts: Integers, lengths: Integers) -> list[Rows]:
    """For each member of [runs, members, documents]."""
    runs, members, documents = lengths.shape
    starts, lengths = (np.stack(list(each), -1).reshape(-1) for each in (starts, lengths))
    return Rows.each(starts, lengths, np.arange(members + 1) * runs * documents)


@dataclass(frozen=True, eq=False)
class Placement:
    lengths: Integers  # of the documents
    # [2, ranks, documents]. The first runs follow each other by rising rank, and the second ones by falling rank.
    halves: Runs
    tokens: list[int]  # each rank's rows; those in no run are padding
    rule: tuple[object, ...]  # what decided it, besides the lengths and the tokens
    _rows: dict[int, Rows] = field(default_factory=dict)  # by rank
    _bounds: dict[int, Table] = field(default_factory=dict)

    @functools.cached_property
    def runs(self) -> Runs:
        return self.halves.joined()

    def rows(self, rank: int) -> Rows:
        """Without the padding."""
        if rank not in self._rows:
            own = self.halves.at([rank])
            self._rows[rank] = rows_at(own.rows, own.lengths)[0]
        return self._rows[rank]

    def in_whole(self, ranks: slice) -> list[Rows]:
        """Where each one's tokens lie among all the documents, end to end."""
        held = self.halves.at(ranks)
        return rows_at(held.positions + before(self.lengths), held.lengths)

    def bounds(self, rank: int, device: torch.device) -> Tensor:
        """The first of its rows of each document, and the end. Padding lies with the document before it."""
        if rank not in self._bounds:
            self._bounds[rank] = Table(torch.from_numpy(np.append(self.halves.row[rank], np.int32(self.tokens[rank]))))
        return self._bounds[rank].on(device)

    def real_rows(self, rank: int, device: torch.device) -> Tensor:
        """As a mask."""
        real = torch.zeros(self.tokens[rank], dtype=torch.bool, device=device)
        return real.index_fill_(0, self.rows(rank).index(device), True)

    def places_like(self, other: "Placement") -> bool:
        """Whether every token has the same rank and row in both."""
        if self.tokens != other.tokens or not np.array_equal(self.lengths, other.lengths):
            return False
        ours, theirs = self.runs, other.runs
        moved = (ours.positions != theirs.positions) | (ours.row != theirs.row)
        return np.array_equal(ours.lengths, theirs.lengths) and not (moved & (ours.lengths > 0)).any()

    @functools.cached_property
    def summary(self) -> str:
        """For ranks to compare."""
        checksum = zlib.crc32(repr((self.rule, self.tokens)).encode(), zlib.crc32(self.lengths.tobytes()))
        return f"{self.lengths.sum()} tokens in {len(self.lengths)} (layout {checksum:08x})"


@functools.lru_cache(32)
def split_alike(one: Placement, other: Placement) -> bool:
    """Whether each rank holds the same tokens of the whole in both, wherever the documents end."""
    pairs, cpu = zip(one.in_whole(slice(None)), other.in_whole(slice(None))), torch.device("cpu")
    return all(torch.equal(ours.index(cpu), theirs.index(cpu)) for ours, theirs in pairs)


def _ranks(size: int) -> Integers:
    return np.arange(size, dtype=np.int32)[:, None]


def _balanced(lengths: Integers, size: int) -> Runs:
    """A document is cut in 2C chunks, and rank r holds chunks r and 2C - 1 - r.

    An early and a late chunk together see as many keys as any other such pair, so causal work is even. Left-over
    tokens go round the ranks in turn.
    """
    chunk, extra = np.divmod(lengths, np.int32(2 * size))
    places = _ranks(size) - before(extra) % size
    places += (places < 0) * np.int32(size)
    early, late = chunk + (places < extra), chunk + (places < extra - size)
    return Runs.end_to_end(np.stack([before(early, 0), lengths - late.cumsum(0, np.int32)]), np.stack([early, late]))


def _contiguous(lengths: Integers, size: int) -> Runs:
    total = int(lengths.sum())
    cuts = np.array([-(-total * rank // size) for rank in range(size + 1)], np.int32)
    ends = np.clip(cuts[:, None] - before(lengths), 0, lengths)
    early = np.diff(ends, axis=0)
    return Runs.end_to_end(np.stack(np.broadcast_arrays(ends[:-1], lengths)), np.stack([early, np.zeros_like(early)]))


@functools.lru_cache(32)
def place(lengths: tuple[int, ...], size: int, order: str = "balanced", multiple: int = 1) -> Placement:
    """The ranks' counts differ by at most 1, before padding at the end raises each to a multiple."""
    counts = np.array(lengths, np.int32)
    halves = (_balanced if order == "balanced" else _contiguous)(counts, size)
    filled = halves.row[:, -1] + halves.lengths[:, :, -1].sum(0)
    return Placement(counts, halves, [-(-count // multiple) * multiple for count in filled.tolist()], (order,))


@functools.lru_cache(32)
def place_padded(lengths: tuple[int, ...], starts: tuple[int, ...], size: int, tokens: int) -> Placement:
    """Transformer Engine's: document i is padded to fill `starts[i]` to `starts[i + 1]`, then cut in 2C chunks."""
    counts, offsets = np.array(lengths, np.int32), np.array(starts, np.int32)
    chunk = np.diff(offsets) // (2 * size)
    positions = np.minimum(np.stack([_ranks(size), 2 * size - 1 - _ranks(size)]) * chunk, counts)
    halves = Runs(positions, np.minimum(chunk, counts - positions), np.tile(offsets[:-1] // size, (size, 1)))
    return Placement(counts, halves, [tokens] * size, starts)


class Pooled(NamedTuple):
    """After a2a groups of consecutive ranks have pooled their tokens."""

    placement: Placement  # among the a2a groups
    own: Rows  # this rank's real tokens, among its rows
    members: list[Rows]  # where each member's go in this rank's a2a group


@functools.lru_cache(32)
def pool(placement: Placement, rank: int, a2a_size: int) -> Pooled:
    (early, late), lengths, _ = placement.halves
    pooled = lengths.reshape(2, -1, a2a_size, lengths.shape[-1]).sum(2, np.int32)
    a2a_groups = Runs.end_to_end(np.stack([early[::a2a_size], late[a2a_size - 1 :: a2a_size]]), pooled)
    members = placement.halves.at(slice(rank - rank % a2a_size, rank - rank % a2a_size + a2a_size))
    return Pooled(
        Placement(placement.lengths, a2a_groups, pooled.sum((0, 2)).tolist(), (*placement.rule, a2a_size)),
        placement.rows(rank),
        rows_at(a2a_groups.at(rank // a2a_size).rows_of(members.positions), members.lengths),
    )
