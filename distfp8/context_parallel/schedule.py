"""What each rank sends, receives and attends to at each step. It is data, which `ring` runs."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.context_parallel.placement import Placement, Run, interleave
from distfp8.ops.attention import Rows, Segment, Segments, Window
from distfp8.ops.attention.scores import DOCUMENT, INDEX, POSITION


class Problem(NamedTuple):
    queries: Placement
    keys: Placement
    window: Window
    bottom_right: bool  # a document's last query and last key share a position; otherwise its first ones do

    def asking(self, rank: int) -> dict[int, list[Run]]:
        """A rank's queries by document, at their positions among its keys."""
        documents = defaultdict(list)
        for run in self.queries.runs[rank]:
            shift = self.keys.lengths[run.document] - self.queries.lengths[run.document] if self.bottom_right else 0
            documents[run.document].append(run._replace(position=run.position + shift) if shift else run)
        return documents


class Step(NamedTuple):
    sends: list[tuple[int, Rows]]  # peers, and those of this rank's keys that they see
    receives: list[tuple[int, Rows]]  # peers, and where their keys go in the step's block
    segments: Segments  # this rank's queries against that block


class Schedule(NamedTuple):
    window: Window
    own: Segments  # this rank's queries against its keys
    steps: list[Step]
    at_once: bool


def _segment(queries: Run, keys: Run) -> Segment:
    return Segment(queries.rows, keys.rows, queries.position - keys.position)


def _seen(asking: dict[int, list[Run]], keys: list[Run], window: Window) -> list[Run]:
    """The parts of `keys` that some query sees."""
    seen = []
    for run in keys:
        blocks = (_segment(queries, run).visible(window) for queries in asking.get(run.document, ()))
        covered = run.row
        for span in (block.keys for block in blocks if block):  # later queries see later keys
            if (start := max(span.start, covered)) < span.stop:
                seen.append(Run(run.document, run.position + start - run.row, start, span.stop - start))
                covered = span.stop
    return seen


def _as_one(queries: Sequence[Run], keys: Sequence[Run], window: Window) -> list[Segment] | None:
    """At most one segment that shows each query the same keys, if there is such.

    A mask that depends on order alone, as a causal one does, can run across the gaps between a rank's runs.
    """
    cells = {(q, k): _segment(q, k).visible(window) for q in queries for k in keys}
    live = [pair for pair, block in cells.items() if block]
    if len(live) <= 1:
        return [_segment(*pair) for pair in live]
    down, across = (range(min(r.row for r in side), max(r.rows.stop for r in side)) for side in zip(*live))
    inside = [(q, k, block) for (q, k), block in cells.items() if q.row in down and k.row in across]
    for lead in {q.position - q.row - k.position + k.row for q, k in live}:
        if all(Segment(q.rows, k.rows, lead + q.row - k.row).visible(window) == block for q, k, block in inside):
            return [Segment(down, across, lead + down.start - across.start)]
    return None


def _cover(queries: Sequence[Run], keys: Sequence[Run], window: Window) -> Iterator[Segment]:
    """Few segments for one document."""
    if (whole := _as_one(queries, keys, window)) is not None:
        yield from whole
    elif len(queries) > 1:
        yield from (segment for run in queries for segment in _cover([run], keys, window))
    else:
        yield from (_segment(queries[0], run) for run in keys)


def _segments(problem: Problem, asking: dict[int, list[Run]], keys: list[Run]) -> Segments:
    documents = itertools.groupby(keys, lambda run: run.document)
    segments = [s for document, runs in documents for s in _cover(asking.get(document, ()), list(runs), problem.window)]
    places = functools.partial(_places, asking, keys)
    return Segments(segments, problem.window, len(problem.keys.lengths) == 1, places)


def _places(asking: dict[int, list[Run]], keys: list[Run]) -> list[Tensor]:
    """For `Scores`. A rank's bias has its own queries by row, and all keys by position."""
    sides = []
    for runs, by_row in (([run for each in asking.values() for run in each], True), (keys, False)):
        side = torch.zeros(3, max((run.rows.stop for run in runs), default=0), dtype=torch.int64, device="cpu")
        for run in runs:
            steps, span = torch.arange(run.length, device="cpu"), side[:, run.row : run.rows.stop]
            span[DOCUMENT], span[POSITION] = run.document, steps + run.position
            span[INDEX] = steps + (run.row if by_row else run.position)
        sides.append(side)
    return sides


@functools.lru_cache(32)
def own_segments(problem: Problem, rank: int) -> Segments:
    return _segments(problem, problem.asking(rank), problem.keys.runs[rank])


@functools.lru_cache(32)
def schedule(problem: Problem, rank: int, at_once: bool) -> Schedule:
    """Step i brings the keys of rank `rank - i`, or else a single step brings everyone's.

    Keys go straight from their owner to each rank that sees them. No rank relays any, so none receives a key that
    its mask hides, and each gradient comes home in one hop.
    """
    size, held, window, asking = len(problem.keys.runs), problem.keys.runs, problem.window, problem.asking(rank)
    distances, steps = range(1, size), []
    for reach in [distances] if at_once and distances else [[distance] for distance in distances]:
        targets, sources = ([(rank + sign * distance) % size for distance in reach] for sign in (1, -1))
        wanted = [Rows(run.rows for run in _seen(problem.asking(peer), held[rank], window)) for peer in targets]
        block, places = interleave([_seen(asking, held[peer], window) for peer in sources])
        sends, receives = (
            [pair for pair in side if pair[1].count] for side in (zip(targets, wanted), zip(sources, places))
        )
        steps.append(Step(sends, receives, _segments(problem, asking, block)))
    return Schedule(window, own_segments(problem, rank), steps, at_once)
