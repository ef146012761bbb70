"""Consecutive tokens of documents, as arrays: a batch may hold thousands of documents on dozens of ranks."""

from typing import Any, NamedTuple

import numpy as np

from distfp8.kernels.attention.rows import Integers, Rows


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
