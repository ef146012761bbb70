"""Few blocks that show each query of some runs the keys of others, for all documents and steps at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distfp8.context_parallel.runs import Runs
from distfp8.kernels.attention.rows import Integers
from distfp8.kernels.attention.segments import FAR, Blocks
from distfp8.kernels.attention.task import Window

_PAIRS_AT_ONCE = 8192  # whose intermediate results stay in the cache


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


def _segments(pairs: Integers, queries: _Pairs, keys: _Pairs, window: Window) -> Iterator[tuple[Integers, ...]]:
    """Where a pair is no one segment, each of its runs of queries is tried alone, and then each run of keys."""
    *segment, failed = _as_one(queries, keys, window)
    yield pairs, *segment
    if len(left := np.flatnonzero(failed)):
        by_query = len(queries.rows) > 1
        repeated = left.repeat(len((queries if by_query else keys).rows))
        sides = (queries.apart(left), keys.of(repeated)) if by_query else (queries.of(repeated), keys.apart(left))
        yield from _segments(pairs[repeated], *sides, window)


def cover(queries: Runs, keys: Runs, window: Window) -> Blocks:
    """`queries` is [runs, documents], and `keys` is [runs, steps, documents]."""
    documents, parts = queries.row.shape[0], []
    down = _Pairs(queries.positions, queries.lengths, queries.rows)
    across = _Pairs(*(each.reshape(len(each), -1) for each in (keys.positions, keys.lengths, keys.rows)))
    held = np.flatnonzero(across.lengths.any(0)).astype(np.int32)
    for pairs in np.array_split(held, len(held) // _PAIRS_AT_ONCE + 1):
        found = list(_segments(pairs, down.of(pairs - pairs // documents * documents), across.of(pairs), window))
        if len(found) > 1:
            columns = [np.concatenate(column) for column in zip(*found)]
            order = np.argsort((columns[0].astype(np.int64) << 32) + columns[1], kind="stable")
            found = [tuple(column[order] for column in columns)]
        parts.append(Blocks.visible(found[0][0] // documents, *found[0][1:], window=window))
    return Blocks(*map(np.concatenate, zip(*parts)))
