"""The order in which graphs are captured, and what follows from it for their replays.

Graphs share one pool of memory. What one of them leaves for later is safe only from those that were captured while it
was held: to the others that memory was free.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Call(NamedTuple):
    module: int
    microbatch: int


class Schedule(NamedTuple):
    calls: list[Call]  # in the order of the samples: by chunk, then by microbatch, then by module
    passes: list[tuple[int, bool]]  # an index into the calls, and whether it is the backward
    microbatches: int


def _microbatches(order: Sequence[int]) -> int:
    started, whole = Counter[int](), bool(order) and all(isinstance(chunk, int) and chunk for chunk in order)
    for chunk in order if whole else ():
        started[chunk] += 1
        whole &= started[-abs(chunk)] <= started[abs(chunk)]
    if not whole or len(set(started.values())) > 1 or len(started) != 2 * max(order):
        raise ValueError(
            f"_order={order!r} must list each chunk's forward (1, 2, ...) and then its backward (-1, -2, ...), "
            "once for each microbatch."
        )
    return started[1]


def schedule_of(modules: int, order: Sequence[int], sizes: Sequence[int] | None) -> Schedule:
    """`sizes` says how many of the modules each chunk has, if they differ."""
    microbatches, chunks = _microbatches(order), max(order)
    sizes = [modules // chunks] * chunks if sizes is None else sizes
    if len(sizes) != chunks or sum(sizes) != modules or min(sizes) < 0:
        raise ValueError(
            f"_num_layers_per_chunk={list(sizes)} must divide {modules} modules among the {chunks} chunks of _order."
        )
    spans = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    calls = [Call(module, microbatch) for span in spans for microbatch in range(microbatches) for module in span]
    passes, started = [], Counter[int]()
    for chunk in order:
        span = spans[abs(chunk) - 1]
        first = span.start * microbatches + started[chunk] * len(span)
        passes += [(call, chunk < 0) for call in range(first, first + len(span))[:: 1 if chunk > 0 else -1]]
        started[chunk] += 1
    return Schedule(calls, passes, microbatches)


@dataclass(eq=False)
class Claim:
    """On memory that was held from the capture at `start` to that at `end`."""

    start: int
    end: float = math.inf


class Pool:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.positions = itertools.count()  # one for each capture
        self.intact: list[Claim] = []

    def replaying(self, position: int) -> None:
        self.intact = [claim for claim in self.intact if claim.start < position < claim.end]

    def claim(self, start: int, end: float = math.inf) -> Claim:
        self.intact.append(claim := Claim(start, end))
        return claim
