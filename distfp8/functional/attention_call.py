"""A call of attention in the plain values that can cross an operation's boundary, and what they stand for."""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.context_parallel.groups import Groups
from distfp8.context_parallel.padded import check_chunks, differences, read_offsets
from distfp8.context_parallel.placement import ORDERS, Placement, place, place_padded
from distfp8.context_parallel.schedule import Problem
from distfp8.kernels.attention import UNMASKED, Packed, Segment, Softmax, Window
from distfp8.kernels.rope import Angles, Turns
from userbuffers.workspace import Workspace

ALONE = -1
WHOLE, TWO_CHUNKS = -1, len(ORDERS)  # the orders that are no SequenceLayout's


class AttentionConfig(NamedTuple):
    """The integers. They cross as one list."""

    sequence_first: int = 0  # tensors are sbhd, not bshd
    left: int = -1
    right: int = -1
    bottom_right: int = 0
    paired: int = 0  # this and the next two are for packed sequences: see `Packed`
    longest_query: int = 0
    longest_key: int = 0
    dropout_stream: int = 0  # tells apart ranks that drew the same seed
    order: int = WHOLE  # in which sequences are split among ranks
    multiple: int = 1
    team: int = ALONE  # this and the next two are `Groups`, by handle
    ring: int = ALONE
    at_once: int = 0
    interleaved_pairs: int = 0  # for the call's angles
    precision: int = 0  # an `Attention`
    output_as_bytes: int = 0  # for the backward

    def batch_first(self, *tensors: Tensor) -> list[Tensor]:
        """From the caller's layout, or back to it."""
        return [tensor.transpose(0, 1) if self.sequence_first else tensor for tensor in tensors]

    @property
    def window(self) -> Window:
        return Window(self.left, self.right)

    @property
    def groups(self) -> Groups:
        team, ring = (None if handle == ALONE else Workspace.from_handle(handle) for handle in (self.team, self.ring))
        return Groups(team, ring, bool(self.at_once))


class AttentionCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    config: AttentionConfig
    scale: float
    dropout: float = 0.0
    hidden: Tensor | None = None
    cu_queries: Tensor | None = None  # of whole sequences, also where they are split
    cu_keys: Tensor | None = None  # None if the keys lie as the queries do
    cu_queries_padded: Tensor | None = None  # for TWO_CHUNKS only
    cu_keys_padded: Tensor | None = None
    layer: Tensor | None = None  # the handle by which context-parallel ranks know the caller
    matters: Tensor | None = None  # on the host: whether `hidden` hides more than the window. None if it may
    # In FP8, the `Angles` by which q and k have yet to turn. The gradients are those of the turned tensors.
    query_angles: Tensor | None = None
    query_positions: Tensor | None = None
    key_angles: Tensor | None = None  # None if the keys turn as the queries do
    key_positions: Tensor | None = None

    @property
    def masked(self) -> bool:
        return self.hidden is not None and (self.matters is None or bool(self.matters))

    def tokens(self, tensor: Tensor) -> int:
        return tensor.shape[0 if self.config.sequence_first else 1]

    def results(self, dtype: torch.dtype, channels: int | None, *tensors: Tensor) -> list[Tensor]:
        """Contiguous in the caller's layout, without padded channels. What cuDNN returns is so already."""
        cut = (each if channels in (None, each.shape[3]) else each[..., :channels] for each in tensors)
        return [x.to(dtype, memory_format=torch.contiguous_format).contiguous() for x in self.config.batch_first(*cut)]

    def real_tokens(self, problem: Problem | None) -> tuple[Tensor | None, Tensor | None]:
        """Which queries and which keys are not padding. None where all are."""
        if self.cu_queries is None:
            return None, None
        sides, device = (self.tokens(self.q), self.tokens(self.k)), self.q.device
        if problem is None:
            queries = torch.arange(sides[0], device=device) < self.cu_queries[-1]
            if self.cu_keys is None and sides[0] == sides[1]:
                return queries, queries
            key_bounds = self.cu_queries if self.cu_keys is None else self.cu_keys
            return queries, torch.arange(sides[1], device=device) < key_bounds[-1]
        rank = self.config.groups.rank
        return problem.queries.real_rows(rank, device), problem.keys.real_rows(rank, device)

    def turns(self) -> list[Turns | None]:
        """The first is for the queries, and the last for the keys."""
        if self.query_angles is None:
            return [None]
        config = self.config

        def batch_first(positions: Tensor | None) -> Tensor | None:
            return None if positions is None else config.batch_first(torch.atleast_2d(positions))[0]

        (q,), interleaved = config.batch_first(self.q), bool(config.interleaved_pairs)
        return [Turns.of(Angles(table, batch_first(rows)), q, interleaved) for table, rows in Angles.of(self[-4:])]

    def softmax(self, seed: Tensor | None) -> Softmax:
        softmax = Softmax(self.scale, self.dropout, hidden=self.hidden if self.masked else None)
        if seed is None:
            return softmax
        if self.q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"A CUDA graph would repeat one mask of attention_dropout={self.dropout} at every replay. "
                "Set attention_dropout=0, or leave attention out of the graph."
            )
        return softmax._replace(seed=int(seed)).forked(self.config.dropout_stream)

    def segments(self) -> Segment | Packed:
        """For whole sequences."""
        config, queries, keys = self.config, self.tokens(self.q), self.tokens(self.k)
        if self.cu_queries is None:
            return Segment(range(queries), range(keys), keys - queries if config.bottom_right else 0)
        bounds = (self.cu_queries, self.cu_queries if self.cu_keys is None else self.cu_keys)
        return Packed(*bounds, config.longest_query, config.longest_key, bool(config.bottom_right), bool(config.paired))

    def problem(self, groups: Groups) -> Problem:
        """For split ones."""
        offsets, key_tokens = ("q", self.cu_queries, self.cu_queries_padded), self.tokens(self.k)
        queries = keys = self._placement(groups, self.tokens(self.q), *offsets)
        if self.cu_keys is not None:
            keys = self._placement(groups, key_tokens, "kv", self.cu_keys, self.cu_keys_padded)
        elif key_tokens != self.tokens(self.q):
            keys = self._placement(groups, key_tokens, *offsets)
        return Problem(queries, keys, self.config.window, bool(self.config.bottom_right))

    def _placement(
        self, groups: Groups, tokens: int, side: str, offsets: Tensor | None, padded: Tensor | None
    ) -> Placement:
        config, size = self.config, groups.size
        if offsets is None:
            if config.window != UNMASKED:  # for which order does not matter
                check_chunks((0, tokens * size), size)
            return place((tokens * size,), size)
        starts = read_offsets(f"cu_seqlens_{side}", offsets)
        lengths = differences(starts)
        if config.order != TWO_CHUNKS:
            placement = place(lengths, size, ORDERS[config.order], config.multiple)
            if tokens != (expected := placement.tokens[groups.rank]):
                raise ValueError(
                    f"Attention was given {tokens} tokens, but this rank's part of the layout has {expected}."
                )
            return placement
        starts = starts if padded is None else read_offsets(f"cu_seqlens_{side}_padded", padded)
        check_chunks(starts, size)
        if starts[-1] > tokens * size or any(real > room for real, room in zip(lengths, differences(starts))):
            raise ValueError(
                f"Sequences of {list(lengths)} tokens do not fit at the offsets {list(starts)} of {size} x {tokens} "
                f"tokens. cu_seqlens_{side} and cu_seqlens_{side}_padded describe whole sequences."
            )
        return place_padded(lengths, starts, size, tokens)


class PendingTurn(NamedTuple):
    """Rotary angles that FP8 attention's quantizers are to apply."""

    angles: list[Tensor | None]
    interleaved: int

    def added_to(self, call: AttentionCall) -> AttentionCall:
        config = AttentionConfig(*call.config[:-3], self.interleaved)
        optional = [*call[6:-4], *self.angles]
        return AttentionCall(call.q, call.k, call.v, config, call.scale, call.dropout, *optional)
