"""What each rank sends, receives and attends to at each step. It is data, which `ring` runs."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distfp8.context_parallel.placement import Placement, Runs, rows_at
from distfp8.kernels.attention.primitive import AnySegments
from distfp8.kernels.attention.rows import Integers, Rows, counting
from distfp8.kernels.attention.segments import FAR, Blocks, Segments
from distfp8.kernels.attention.task import DOCUMENT, INDEX, POSITION, Window

_PAIRS_AT_ONCE = 8192  # whose intermediate results stay in the cache

Route = list[tuple[int, Rows]]


class Problem(NamedTuple):
    queries: Placement
    keys: Placement
    window: Window
    bottom_right: bool  # a document's last query and last key share a position; otherwise its first ones do

    def asking(self, ranks: Any) -> Runs:
        """Their queries, at their positions among the keys."""
        positions, lengths, row = self.queries.runs.at(ranks)
        shift = self.keys.lengths - self.queries.lengths
        return Runs(positions + shift if self.bottom_right else positions, lengths, row)

    def reach(self) -> Window:
        """The window, without a limit that no document reaches."""
        longest = max(self.queries.lengths.max(), self.keys.lengths.max())
        return Window(*(-1 if side >= longest else side for side in self.window))


class RingStep(NamedTuple):
    sends: Route  # peers, and those of this rank's keys that they see
    receives: Route  # peers, and where their keys go in the step's block
    segments: Segments  # this rank's queries against that block


class Schedule(NamedTuple):
    window: Window
    own: AnySegments  # this rank's queries against its keys
    steps: list[RingStep]
    at_once: bool
    most_keys: int = 0  # that any rank sends to any other


def _in_sight(asking: Runs, window: Window) -> list[tuple[Any, Any]]:
    """The stretches of positions that some query sees, as starts and stops. They neither overlap nor touch."""
    (early, late), (early_stop, late_stop), (some, both) = asking.positions, asking.stops, asking.lengths > 0
    left, right = (FAR if side < 0 else side for side in window)
    last = np.where(both, late_stop, early_stop)
    if min(window) < 0:
        return [(early - left, (last + right) * some)]
    apart = both & (early_stop + right < late - left)
    return [(early - left, (np.where(apart, early_stop, last) + right) * some), (late - left, (last + right) * apart)]


def _seen(sight: list[tuple[Any, Any]], positions: Integers, stops: Integers) -> tuple[Integers, Integers]:
    """The positions and lengths of the parts of runs that are in `sight`.

    Run i's part of the second stretch excludes run i + 1's part of the first, so those share a place.
    """
    firsts = [np.maximum(positions, start) for start, _ in sight]
    lengths = [np.maximum(np.minimum(stops, stop) - first, 0) for first, (_, stop) in zip(firsts, sight)]
    if len(sight) == 1:
        return firsts[0], lengths[0]
    shared = np.where(lengths[0][1:] > 0, firsts[0][1:], firsts[1][:-1]), lengths[0][1:] + lengths[1][:-1]
    first, length = (np.concatenate([x[0][:1], middle, x[1][-1:]]) for x, middle in zip((firsts, lengths), shared))
    return first, length


def _others(own: Runs, lengths: Integers) -> tuple[Integers, Integers]:
    """The positions and stops of the runs that all other ranks hold together."""
    starts, stops = (np.where(own.lengths > 0, each, lengths) for each in (own.positions, own.stops))
    return np.stack([np.zeros_like(lengths), *stops]), np.stack([*starts, lengths])


class _Pairs(NamedTuple):
    """[runs, pairs]. A pair is one document at one step."""

    positions: Integers
    lengths: Integers
    rows: Integers

    def of(self, pairs: Integers) -> "_Pairs":
        return _Pairs(*(each.take(pairs, 1) for each in self))

    def apart(self, pairs: Integers) -> "_Pairs":
        """Each run of those pairs, as a pair of its own."""
        return _Pairs(*(each.T.reshape(1, -1) for each in self.of(pairs)))


def _as_one(queries: _Pairs, keys: _Pairs, window: Window) -> tuple[Integers, ...]:
    """Each pair's first row, height, first column, width and offset as one segment, and whether none fits it.

    A mask that depends on order alone, as a causal one does, can run across the gaps between a rank's runs. A
    segment has one lead of positions over rows. Each cell, a run of queries against one of keys, has its own, and
    tolerates others as far as they move no edge of the window inside it.
    """
    height, width = queries.lengths[:, None], keys.lengths[None]
    offset = queries.positions[:, None] - keys.positions[None]
    lead = (queries.positions - queries.rows)[:, None] - (keys.positions - keys.rows)[None]
    edges = []  # how far inside each the cell begins to show, and how far inside it all shows
    if window.right >= 0:
        edges.append((1, offset + (height + (window.right - 1)), offset - (width - (window.right + 1))))
    if window.left >= 0:
        edges.append((-1, (width + (window.left - 1)) - offset, (window.left + 1 - height) - offset))
    live: Any = (height > 0) & (width > 0)
    for _, some, _ in edges:
        live &= some >= 0
    asking, shown = live.any(1), live.any(0)
    outside, fits = ~(asking[:, None] & shown[None]), live
    for sign, some, whole in edges:
        signed = lead if sign > 0 else -lead
        least = (signed - np.maximum(whole, ((some < 0) | outside) * FAR)).max((0, 1))
        most = (signed + np.maximum(~some, ((whole >= 0) | outside) * FAR)).min((0, 1))
        fits = fits & (signed >= least) & (signed <= most)
    found = fits.any((0, 1))
    top, left = ((side.rows + ~used * FAR).min(0) for side, used in ((queries, asking), (keys, shown)))
    down, across = ((side.lengths * used).sum(0, np.int32) for side, used in ((queries, asking), (keys, shown)))
    chosen = ((lead + FAR) * fits).max((0, 1)) - FAR
    return top, down * found, left, across, (chosen + top - left) * found, asking.any(0) & ~found


def _pair_segments(pairs: Integers, queries: _Pairs, keys: _Pairs, window: Window) -> Iterator[tuple[Integers, ...]]:
    """Where a pair is no one segment, each of its runs of queries is tried alone, and then each run of keys."""
    *segment, failed = _as_one(queries, keys, window)
    yield pairs, *segment
    if len(left := np.flatnonzero(failed)):
        by_query = len(queries.rows) > 1
        repeated = left.repeat(len((queries if by_query else keys).rows))
        sides = (queries.apart(left), keys.of(repeated)) if by_query else (queries.of(repeated), keys.apart(left))
        yield from _pair_segments(pairs[repeated], *sides, window)


def _cover(queries: Runs, keys: Runs, window: Window) -> Blocks:
    """Few blocks that show each query the keys in its window, for all documents and steps at once.

    `queries` is [runs, documents], and `keys` is [runs, steps, documents].
    """
    documents, parts = queries.row.shape[0], []
    down = _Pairs(queries.positions, queries.lengths, queries.rows)
    across = _Pairs(*(each.reshape(len(each), -1) for each in (keys.positions, keys.lengths, keys.rows)))
    held = np.flatnonzero(across.lengths.any(0)).astype(np.int32)
    for pairs in np.array_split(held, len(held) // _PAIRS_AT_ONCE + 1):
        found = list(_pair_segments(pairs, down.of(pairs - pairs // documents * documents), across.of(pairs), window))
        if len(found) > 1:
            columns = [np.concatenate(column) for column in zip(*found)]
            order = np.argsort((columns[0].astype(np.int64) << 32) + columns[1], kind="stable")
            found = [tuple(column[order] for column in columns)]
        step = found[0][0] // documents
        parts.append(Blocks.visible(step, *found[0][1:], found[0][0] - step * documents, window=window))
    return Blocks(*map(np.concatenate, zip(*parts)))


def _segments(problem: Problem, rank: int, blocks: Runs) -> list[Segments]:
    """For each step of [runs, steps, documents]."""
    asking, steps = problem.asking(rank), len(blocks.row)
    places = [functools.partial(_places, asking, blocks, step) for step in range(steps)]
    return Segments.each(_cover(asking, blocks, problem.reach()), len(problem.keys.lengths) == 1, places)


def _places(asking: Runs, blocks: Runs, step: int) -> list[Tensor]:
    """For `BoundScoreMod`. A rank's bias has its own queries by row, and all keys by position."""
    sides = []
    for runs, by_row in ((asking, True), (blocks.at(step), False)):
        lengths = torch.from_numpy(runs.lengths.T.flatten()).long()
        rows, positions = (counting(torch.from_numpy(x.T.flatten()), lengths) for x in (runs.rows, runs.positions))
        side = torch.zeros(3, int(rows[-1]) + 1 if len(rows) else 0, dtype=torch.int64, device="cpu")
        side[DOCUMENT, rows] = torch.repeat_interleave(lengths.view(len(runs.row), -1).sum(1))
        side[POSITION, rows], side[INDEX, rows] = positions, rows if by_row else positions
        sides.append(side)
    return sides


@functools.lru_cache(32)
def own_segments(problem: Problem, rank: int) -> Segments:
    return _segments(problem, rank, problem.keys.runs.at([rank]))[0]


@functools.lru_cache(32)
def schedule(problem: Problem, rank: int, at_once: bool) -> Schedule:
    """RingStep i brings the keys of rank `rank - i`, or else a single step brings everyone's.

    Keys go straight from their owner to each rank that sees them. No rank relays any, so none receives a key that
    its mask hides, and each gradient comes home in one hop.
    """
    steps = _steps(problem, rank, at_once) if len(problem.keys.tokens) > 1 else []
    most = max(problem.keys.tokens)
    if problem.queries is problem.keys and min(problem.window) >= 0:  # each of two runs a document sees so many more
        most = min(most, 2 * len(problem.keys.lengths) * sum(problem.window))
    return Schedule(problem.window, own_segments(problem, rank), steps, at_once, most)


def _steps(problem: Problem, rank: int, at_once: bool) -> list[RingStep]:
    size, window, own = len(problem.keys.tokens), problem.reach(), problem.keys.runs.at([rank])
    targets, sources = ([(rank + sign * distance) % size for distance in range(1, size)] for sign in (1, -1))
    positions, lengths = _seen(_in_sight(problem.asking(targets), window), own.positions, own.stops)
    sends = list(zip(targets, rows_at(own.rows_of(positions), lengths)))
    sight, held = _in_sight(problem.asking(rank), window), problem.keys.runs.at(sources)
    positions, lengths = _seen(sight, held.positions, held.stops)
    if at_once:
        blocks = Runs.end_to_end(*_seen(sight, *_others(own, problem.keys.lengths[None])))
        transfers = [(sends, list(zip(sources, rows_at(blocks.rows_of(positions), lengths))))]
    else:
        blocks = Runs.end_to_end(positions, lengths)
        counts = blocks.row[:, -1] + lengths[:, :, -1].sum(0)
        transfers = [([send], [(peer, Rows([range(n)]))]) for send, peer, n in zip(sends, sources, counts.tolist())]
    return [
        RingStep([pair for pair in sent if pair[1].count], [pair for pair in received if pair[1].count], segments)
        for (sent, received), segments in zip(transfers, _segments(problem, rank, blocks))
    ]
