"""Which rank holds which tokens of which document. Every rank derives it alone, from the documents' lengths."""

import functools
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.ops.attention import Rows

ORDERS = ("balanced", "contiguous")


class Run(NamedTuple):
    """Consecutive tokens of a document, in consecutive rows."""

    document: int
    position: int
    row: int
    length: int

    @property
    def rows(self) -> range:
        return range(self.row, self.row + self.length)


@dataclass(frozen=True, eq=False)
class Placement:
    lengths: tuple[int, ...]  # of the documents
    runs: list[list[Run]]  # each rank's, by document and position, and so by row
    tokens: list[int]  # each rank's rows; those in no run are padding

    @functools.cached_property
    def rows(self) -> list[Rows]:
        """Each rank's, without the padding."""
        return [Rows(run.rows for run in runs) for runs in self.runs]

    def real_rows(self, rank: int, device: torch.device) -> Tensor | None:
        """As a mask, or None if there is no padding."""
        if self.rows[rank].are_all(self.tokens[rank]):
            return None
        real = torch.zeros(self.tokens[rank], dtype=torch.bool, device=device)
        return real.index_fill_(0, self.rows[rank].index(device), True)

    @functools.cached_property
    def summary(self) -> str:
        """For ranks to compare."""
        checksum = zlib.crc32(repr((self.lengths, self.runs, self.tokens)).encode())
        return f"{sum(self.lengths)} tokens in {len(self.lengths)} (layout {checksum:08x})"


def _append(runs: list[Run], run: Run) -> None:
    if runs and (last := runs[-1])[:3] == (run.document, run.position - last.length, run.row - last.length):
        runs[-1] = last._replace(length=last.length + run.length)
    elif run.length:
        runs.append(run)


def _balanced(lengths: Sequence[int], size: int) -> list[list[tuple[int, int]]]:
    """Each document's pieces in order, as (rank, length).

    A document is cut in 2C chunks, and rank r holds chunks r and 2C - 1 - r. An early and a late chunk together see
    as many keys as any other such pair, so causal work is even. Left-over tokens go round the ranks in turn.
    """
    owners, documents, turn = [*range(size), *reversed(range(size))], [], 0
    for length in lengths:
        chunk, extra = divmod(length, 2 * size)
        places = [(rank - turn) % size + size * (i >= size) for i, rank in enumerate(owners)]
        documents.append([(rank, chunk + (place < extra)) for rank, place in zip(owners, places)])
        turn += extra
    return documents


def _contiguous(lengths: Sequence[int], size: int) -> list[list[tuple[int, int]]]:
    cuts = list(itertools.pairwise(-(-sum(lengths) * rank // size) for rank in range(size + 1)))
    documents = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [
        [(rank, max(0, min(stop, end) - max(start, first))) for rank, (first, end) in enumerate(cuts)]
        for start, stop in documents
    ]


@functools.lru_cache(32)
def place(lengths: tuple[int, ...], size: int, order: str = "balanced", multiple: int = 1) -> Placement:
    """The ranks' counts differ by at most 1, before padding at the end raises each to a multiple."""
    runs: list[list[Run]] = [[] for _ in range(size)]
    filled = [0] * size
    for document, pieces in enumerate((_balanced if order == "balanced" else _contiguous)(lengths, size)):
        position = 0
        for rank, length in pieces:
            _append(runs[rank], Run(document, position, filled[rank], length))
            position, filled[rank] = position + length, filled[rank] + length
    return Placement(lengths, runs, [-(-count // multiple) * multiple for count in filled])


@functools.lru_cache(32)
def place_padded(lengths: tuple[int, ...], starts: tuple[int, ...], size: int, tokens: int) -> Placement:
    """Transformer Engine's: document i is padded to fill `starts[i]` to `starts[i + 1]`, then cut in 2C chunks."""
    runs: list[list[Run]] = [[] for _ in range(size)]
    for document, (length, (start, stop)) in enumerate(zip(lengths, itertools.pairwise(starts))):
        chunk = (stop - start) // (2 * size)
        for rank in range(size):
            for half, position in enumerate((rank * chunk, (2 * size - 1 - rank) * chunk)):
                real = max(0, min(chunk, length - position))
                _append(runs[rank], Run(document, position, start // size + half * chunk, real))
    return Placement(lengths, runs, [tokens] * size)


def interleave(sources: Sequence[Sequence[Run]]) -> tuple[list[Run], list[Rows]]:
    """The runs of a block that holds all the sources' tokens in order, and the rows of it that each one fills."""
    block: list[Run] = []
    spans: list[list[range]] = [[] for _ in sources]
    row = 0
    for run, source in sorted((run, source) for source, runs in enumerate(sources) for run in runs):
        _append(block, moved := run._replace(row=row))
        spans[source].append(moved.rows)
        row += run.length
    return block, [Rows(each) for each in spans]


class Pooled(NamedTuple):
    """After teams of consecutive ranks have pooled their tokens."""

    placement: Placement  # among the teams
    own: Rows  # this rank's real tokens, among its rows
    members: list[Rows]  # where each member's go in this rank's team


@functools.lru_cache(32)
def pool(placement: Placement, rank: int, team: int) -> Pooled:
    teams = [interleave(placement.runs[first : first + team]) for first in range(0, len(placement.runs), team)]
    tokens = [sum(run.length for run in runs) for runs, _ in teams]
    pooled = Placement(placement.lengths, [runs for runs, _ in teams], tokens)
    return Pooled(pooled, placement.rows[rank], teams[rank // team][1])
