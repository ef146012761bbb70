"""Turns segments that the host knows into few calls of a backend. They are arrays, since there may be very many."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distfp8.kernels.attention.rows import Integers, Rows, Table
from distfp8.kernels.attention.task import Band, Block, Packed, Window

FAR = np.int32(1 << 29)  # further than any two tokens lie apart
_WORTH_A_PLAN = 1 << 28  # scores, from which cuDNN's speed repays its planning for a shape that comes only once


def _band(low: int, high: int) -> Band:
    return Band(None if low == -FAR else low, None if high == FAR else high)


class Blocks(NamedTuple):
    """The fields of `Block`s, by step and then in the order of their rows. An edge that hides nothing is `FAR` out."""

    step: Integers
    top: Integers
    height: Integers
    left: Integers
    width: Integers
    low: Integers
    high: Integers
    document: Integers

    @staticmethod
    def visible(*segments: Integers, window: Window) -> "Blocks":
        """`Segment.visible` for each step, first query, height, first key, width, offset and document."""
        step, row, height, column, width, offset, document = segments
        low = -height if window.left < 0 else offset - window.left
        high = width if window.right < 0 else offset + window.right
        top, bottom = np.maximum(-high, 0), np.minimum(height, width - low)
        left = np.maximum(top + low, 0)
        height, width, shift = bottom - top, np.minimum(width, bottom + high) - left, top - left
        low, high = low + shift, high + shift
        low, high = np.where(low > 1 - height, low, -FAR), np.where(high < width - 1, high, FAR)
        blocks = Blocks(step, row + top, height, column + left, width, low, high, document)
        return blocks.where((height > 0) & (width > 0))

    def at(self, index: Integers | slice) -> "Blocks":
        return Blocks(*(field[index] for field in self))

    def where(self, chosen: Integers) -> "Blocks":
        return self if chosen.all() else self.at(np.flatnonzero(chosen))

    def listed(self) -> list[Block]:
        return [
            Block(range(top, top + height), range(left, left + width), _band(low, high))
            for top, height, left, width, low, high in zip(*(field.tolist() for field in self[1:7]))
        ]


class _Offsets:
    """Those of all the calls that were planned together, so that they reach a device in one copy."""

    def __init__(self, blocks: Blocks, bounds: list[int]) -> None:
        self._sides, self._bounds, self._tables = (blocks.height, blocks.width), bounds, dict[int, Table]()
        self._documents = Table(torch.from_numpy(blocks.document))

    def table(self, batch: int) -> Table:
        bounds = self._bounds
        if batch not in self._tables:
            sides, table = np.stack(self._sides), np.zeros((2, bounds[-1] * batch + len(bounds)), np.int32)
            for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
                into = table[:, start * batch + number + 1 : stop * batch + number + 1]
                np.concatenate([sides[:, start:stop]] * batch, 1).cumsum(1, np.int32, into)
            self._tables[batch] = Table(torch.from_numpy(table))
        return self._tables[batch]

    def of(self, call: int, batch: int, device: torch.device) -> Tensor:
        start, stop = self._bounds[call : call + 2]
        return self.table(batch).on(device)[:, start * batch + call : stop * batch + call + 1]

    def documents(self, call: int, device: torch.device) -> Tensor:
        return self._documents.on(device)[self._bounds[call] : self._bounds[call + 1]]


class Bounds(NamedTuple):
    """The lengths of blocks that run end to end."""

    offsets: _Offsets
    call: int
    longest_query: int
    longest_key: int

    def packed(self, batch: int, device: torch.device) -> Packed:
        queries, keys = self.offsets.of(self.call, batch, device)
        return Packed(queries, keys, self.longest_query, self.longest_key, True, False, exact=True)


class Call(NamedTuple):
    queries: Rows
    keys: Rows
    band: Band
    bounds: Bounds | None = None
    document: int = 0  # of a lone block

    @staticmethod
    def of(block: Block, document: int = 0) -> "Call":
        return Call(Rows([block.queries]), Rows([block.keys]), block.band, None, document)

    def documents(self, device: torch.device) -> int | Tensor:
        """Each block's."""
        return self.document if self.bounds is None else self.bounds.offsets.documents(self.bounds.call, device)


class Segments:
    """The blocks of one step, under one window, and the calls that compute them. No query meets a key twice."""

    def __init__(self, blocks: Blocks, places: Callable[[], Sequence[Tensor]] | None) -> None:
        self._blocks, self._make_places, self._places = blocks, places, list[Table]()
        self.calls: list[Call] = []

    @staticmethod
    def each(
        blocks: Blocks, recurring: bool, places: Sequence[Callable[[], Sequence[Tensor]] | None]
    ) -> list["Segments"]:
        """For each step. With `recurring`, the shapes are likely to come again.

        A step's `places` makes those that `BoundScoreMod` need, on the host.
        """
        bounds = np.searchsorted(blocks.step, np.arange(len(places) + 1, dtype=np.int32)).tolist()
        steps = [Segments(blocks.at(slice(*span)), make) for span, make in zip(itertools.pairwise(bounds), places)]
        alone = np.multiply(blocks.height, blocks.width, dtype=np.float64) >= (0 if recurring else _WORTH_A_PLAN)
        large = blocks.where(alone)
        for step, block, document in zip(large.step.tolist(), large.listed(), large.document.tolist()):
            steps[step].calls.append(Call.of(block, document))
        for step, call in _packed(_regular(blocks.where(~alone))) if not alone.all() else ():
            steps[step].calls.append(call)
        return steps

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return self._blocks.listed()

    def places(self, device: torch.device) -> tuple[Tensor, Tensor]:
        assert self._make_places is not None
        self._places = self._places or [Table(side) for side in self._make_places()]
        return self._places[0].on(device), self._places[1].on(device)


def _regular(blocks: Blocks) -> Blocks:
    """With bands from the bottom right. A block with one edge is cut in two, if need be, to end it in that corner."""
    _, _, height, _, width, low, high, _ = blocks
    by_keys = (low > -FAR) & (high == FAR) & (height + low < width)
    cut = by_keys | ((high < FAR) & (low == -FAR) & (width - high < height))
    if len(parents := np.flatnonzero(cut)):
        whole, across = blocks.at(parents), by_keys[parents]
        columns, rows = (whole.height + whole.low) * across, (whole.width - whole.high) * ~across
        blocks, first = blocks.at(np.arange(len(cut)).repeat(cut + 1)), parents + np.arange(len(parents))
        _, top, height, left, width, low, high, _ = blocks
        height[first], width[first] = np.where(across, whole.height, rows), np.where(across, columns, whole.width)
        top[first + 1], height[first + 1] = whole.top + rows, whole.height - rows
        left[first + 1], width[first + 1] = whole.left + columns, whole.width - columns
        low[first + 1], high[first + 1] = -FAR, FAR
    shift = height - width
    return Blocks(*blocks[:5], low + shift * (low > -FAR), high + shift * (high < FAR), blocks.document)


def _changes(blocks: Blocks) -> Integers:
    """Whether each block after the first has another step or band than the one before it."""
    step, low, high = (field[1:] != field[:-1] for field in (blocks.step, blocks.low, blocks.high))
    return step | low | high


def _in_order(blocks: Blocks) -> tuple[Blocks, Blocks]:
    """Those that follow the one before them of their step and band, in queries and keys, and the rest."""
    kept, rest = blocks, np.zeros(len(blocks.step), bool)
    while True:
        early = (kept.top[1:] < (kept.top + kept.height)[:-1]) | (kept.left[1:] < (kept.left + kept.width)[:-1])
        early &= ~_changes(kept)
        if not early.any():
            return kept, blocks.where(rest)
        early[1:] &= ~early[:-1]  # the next may follow the one before this
        rest[np.flatnonzero(~rest)[1:][early]] = True
        kept = blocks.where(~rest)


def _packed(blocks: Blocks) -> list[tuple[int, Call]]:
    """With their steps. Blocks can share a call if they have one band from the bottom right, and no row in common."""
    if (_changes(blocks) & (blocks.step[1:] == blocks.step[:-1])).any():
        blocks = blocks.at(np.lexsort((blocks.high, blocks.low, blocks.step)))
    rounds, starts = [], [0]
    while len(blocks.step):
        kept, blocks = _in_order(blocks)
        starts += (np.append(np.flatnonzero(_changes(kept)) + 1, len(kept.step)) + starts[-1]).tolist()
        rounds.append(kept)
    blocks = rounds[0] if len(rounds) == 1 else Blocks(*map(np.concatenate, zip(*rounds)))
    bounds, offsets = np.array(starts), _Offsets(blocks, starts)
    sides = Rows.each(blocks.top, blocks.height, bounds), Rows.each(blocks.left, blocks.width, bounds)
    longest = (np.maximum.reduceat(side, bounds[:-1]).tolist() for side in (blocks.height, blocks.width))
    described = (field[bounds[:-1]].tolist() for field in (blocks.step, blocks.low, blocks.high))
    return [
        (step, Call(queries, keys, _band(low, high), Bounds(offsets, number, height, width)))
        for number, (queries, keys, height, width, step, low, high) in enumerate(zip(*sides, *longest, *described))
    ]
