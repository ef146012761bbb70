"""Turns segments that the host knows into few calls of a backend."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.ops.attention.rows import Rows, Table
from distfp8.ops.attention.task import Band, Block, Packed, Segment, Window

_UNMASKED = Band(None, None)
_WORTH_A_PLAN = 1 << 28  # scores, from which cuDNN's speed repays its planning for a shape that comes only once


class Bounds:
    """The lengths of blocks that run end to end."""

    def __init__(self, blocks: list[Block]) -> None:
        self._sides = [len(block.queries) for block in blocks], [len(block.keys) for block in blocks]
        self._tables: dict[int, Table] = {}

    def packed(self, batch: int, device: torch.device) -> Packed:
        if batch not in self._tables:
            offsets = [list(itertools.accumulate(side * batch, initial=0)) for side in self._sides]
            self._tables[batch] = Table(torch.tensor(offsets, dtype=torch.int32, device="cpu"))
        queries, keys = self._tables[batch].on(device)
        return Packed(queries, keys, max(self._sides[0]), max(self._sides[1]), True, False, exact=True)


class Call(NamedTuple):
    queries: Rows
    keys: Rows
    band: Band
    bounds: Bounds | None = None

    @staticmethod
    def of(block: Block) -> "Call":
        return Call(Rows([block.queries]), Rows([block.keys]), block.band)


class Segments:
    """Any number of segments, in the order of their rows, under one window. No query meets a key twice.

    With `recurring`, their shapes are likely to come again. `places` makes those that `Scores` need, on the host.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        window: Window,
        recurring: bool,
        places: Callable[[], Sequence[Tensor]] | None = None,
    ) -> None:
        self._make_places, self._places = places, list[Table]()
        self.blocks = [block for segment in segments if (block := segment.visible(window))]
        self.calls: list[Call] = []
        # Blocks can share a packed call if they have one band from the bottom right, and no row in common.
        packs: dict[Band, list[list[Block]]] = defaultdict(list)
        for block in self.blocks:
            if recurring or len(block.queries) * len(block.keys) >= _WORTH_A_PLAN:
                self.calls.append(Call.of(block))
                continue
            for piece in _regular(block):
                alike = packs[piece.band.shifted(len(piece.queries) - len(piece.keys))]
                if pack := next((pack for pack in alike if _follows(piece, pack[-1])), None):
                    pack.append(piece)
                else:
                    alike.append([piece])
        for band, alike in packs.items():
            self.calls += [Call(Rows(b.queries for b in p), Rows(b.keys for b in p), band, Bounds(p)) for p in alike]

    def places(self, device: torch.device) -> tuple[Tensor, Tensor]:
        assert self._make_places is not None
        self._places = self._places or [Table(side) for side in self._make_places()]
        return self._places[0].on(device), self._places[1].on(device)


def _regular(block: Block) -> list[Block]:
    """Cuts a block with one edge in two, if need be, so that the edge ends in a bottom-right corner."""
    queries, keys, (low, high) = block
    if low is not None and high is None and (cut := len(queries) + low) < len(keys):
        return [Block(queries, keys[:cut], block.band), Block(queries, keys[cut:], _UNMASKED)]
    if high is not None and low is None and (cut := len(keys) - high) < len(queries):
        return [Block(queries[:cut], keys, block.band), Block(queries[cut:], keys, _UNMASKED)]
    return [block]


def _follows(block: Block, last: Block) -> bool:
    return block.queries.start >= last.queries.stop and block.keys.start >= last.keys.stop
