"""Descriptions of which queries see which keys, and of how their scores become weights."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.attention.score_mod import BoundScoreMod

Gradients = tuple[Tensor, Tensor, Tensor]  # of q, k and v


class Window(NamedTuple):
    """A query at position p sees the keys from p - left to p + right, both included. -1 is no limit."""

    left: int
    right: int


UNMASKED, CAUSAL = Window(-1, -1), Window(-1, 0)


class Segment(NamedTuple):
    """Rows of q against rows of k and v, in every batch entry."""

    queries: range
    keys: range
    offset: int = 0  # the first query's position, less the first key's

    def visible(self, window: Window) -> "Block | None":
        """Without the queries that see no key and the keys that no query sees. None if that leaves nothing."""
        band = Band.of(window).shifted(self.offset)
        transposed = Band(*(None if edge is None else -edge for edge in reversed(band)))
        down = transposed.keys_seen(range(len(self.keys)), len(self.queries))
        across = band.keys_seen(down, len(self.keys))
        if not (down and across):
            return None
        return Block(self.queries[rows(down)], self.keys[rows(across)], band.within(down, across))


class Packed(NamedTuple):
    """Documents end to end in a batch of one, with their bounds on the device. Later rows are padding."""

    cu_queries: Tensor  # int32 [documents + 1]
    cu_keys: Tensor
    longest_query: int  # an upper bound, or 0 if none is known
    longest_key: int
    bottom_right: bool  # a document's last query and last key share a position; otherwise its first ones do
    paired: bool  # the caller expects every document to have as many queries as keys
    exact: bool = False  # the bounds are known to be right and to cover all rows, and every query sees a key


class Quantized(NamedTuple):
    """Says that q, k, v and the output's gradient are quantized. See `quantized`."""

    scales: Tensor  # a row for each query head
    dtype: torch.dtype  # of the results
    cache: list[Any] | None = None  # where a backend may keep what it made of the queries, for its next call


class Softmax(NamedTuple):
    scale: float
    dropout: float = 0.0
    seed: int = 0
    mask: Tensor | None = None  # bool, broadcasts to [batch, heads, rows of q, rows of k]
    quantized: Quantized | None = None
    score_mod: BoundScoreMod | None = None  # never with `quantized`

    def dtype_of(self, operand: Tensor) -> torch.dtype:
        """That of a finished result."""
        return operand.dtype if self.quantized is None else self.quantized.dtype

    def among_steps(self) -> tuple["Softmax", "Softmax"]:
        """For the first of several calls with the same queries, whose results are the start of sums, and the rest."""
        if self.quantized is None:
            return self, self
        rest = self.quantized._replace(cache=[])
        return self._replace(quantized=rest._replace(dtype=torch.float32)), self._replace(quantized=rest)

    def of_heads(self, heads: range) -> "Softmax":
        if self.score_mod is not None:
            return self._replace(score_mod=self.score_mod.of_heads(rows(heads)))
        if self.quantized is None:
            return self
        return self._replace(quantized=self.quantized._replace(scales=self.quantized.scales[rows(heads)]))

    def forked(self, stream: int | str) -> "Softmax":
        """The same, with a dropout mask unrelated to that of any other stream."""
        if not self.dropout:
            return self
        digest = hashlib.blake2b(f"{self.seed} {stream}".encode(), digest_size=8).digest()
        return self._replace(seed=int.from_bytes(digest, "little") >> 1)


class Band(NamedTuple):
    """Query row i sees key row j if low <= j - i <= high. None is no limit."""

    low: int | None
    high: int | None

    @staticmethod
    def of(window: Window) -> "Band":
        return Band(None if window.left < 0 else -window.left, None if window.right < 0 else window.right)

    def shifted(self, offset: int) -> "Band":
        return Band(*(None if edge is None else edge + offset for edge in self))

    def keys_seen(self, queries: range, keys: int) -> range:
        start = 0 if self.low is None else max(0, queries.start + self.low)
        stop = keys if self.high is None else min(keys, queries.stop + self.high)
        return range(start, max(start, stop))

    def within(self, queries: range, keys: range) -> "Band":
        """The band in the rows of a block, without the edges that hide nothing there."""
        low, high = self.shifted(queries.start - keys.start)
        return Band(
            None if low is None or low <= 1 - len(queries) else low,
            None if high is None or high >= len(keys) - 1 else high,
        )


class Block(NamedTuple):
    queries: range
    keys: range
    band: Band


class Task(NamedTuple):
    """What a backend computes, over all rows of the tensors that it is given."""

    band: Band  # when packed, measured from each document's diagonal
    packed: Packed | None
    softmax: Softmax


def rows(span: range) -> slice:
    return slice(span.start, span.stop)
