"""A call of attention in the plain values and tensors that cross an operation's boundary, and what they stand for."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.context_parallel.groups import Groups
from distfp8.context_parallel.padded import check_chunks, differences, read_offsets
from distfp8.context_parallel.placement import ORDERS, Placement, place, place_padded
from distfp8.context_parallel.schedule import Problem
from distfp8.functional.attention_arguments import token_dim
from distfp8.kernels.attention.operands import locate
from distfp8.kernels.attention.task import UNMASKED, BoundScoreMod, Packed, Segment, Softmax, Window
from distfp8.kernels.library import Config
from distfp8.kernels.rope import Angles, Parts
from distfp8.quantization.specs import Attention
from userbuffers import plan
from userbuffers.workspace import Workspace

ALONE = -1
WHOLE, TWO_CHUNKS = -1, len(ORDERS)  # the orders that are no SequenceLayout's


class AttentionConfig(NamedTuple):
    """All that the compiler may take as constant. It crosses an operation's boundary as its `digest`."""

    qkv_format: str
    heads: int
    kv_heads: int
    head_dim_qk: int
    head_dim_v: int
    scale: float
    left: int = -1
    right: int = -1
    bottom_right: bool = False
    paired: bool = False  # as in `Packed`
    dropout: float = 0.0
    dropout_stream: int = 0  # tells apart ranks that drew the same seed
    runs: int = 0  # if q holds K and V too, as `Parts.groups`
    interleaved: bool = False  # the channels that rotate together
    order: int = WHOLE  # in which sequences are split among ranks
    multiple: int = 1
    a2a_group: int = ALONE  # this and the next two are `Groups`, by handle
    ring: int = ALONE
    at_once: bool = False
    precision: int = Attention.HIGH_PRECISION
    quantizes_output: bool = False  # to save it
    score_mod: str = ""  # its summary
    softcap: float = 0.0
    pre_scale: bool = False
    by_document: bool = False  # as in `BoundScoreMod`
    return_max_logit: bool = False
    learns_bias: bool = False
    learns_sinks: bool = False
    planned: bool = False  # the host reads no tensor, so a plan can serve

    def batch_first(self, *tensors: Tensor) -> list[Tensor]:
        if self.qkv_format == "thd":
            return [tensor[None] for tensor in tensors]
        return self.as_given(*tensors)

    def as_given(self, *tensors: Tensor) -> list[Tensor]:
        """Undoes `batch_first`."""
        if self.qkv_format == "thd":
            return [tensor[0] for tensor in tensors]
        return [tensor.transpose(0, 1) if self.qkv_format == "sbhd" else tensor for tensor in tensors]

    @property
    def digest(self) -> str:
        digest = Config(self).digest
        Config.by_digest[digest] = self
        return digest

    @property
    def parts(self) -> Parts:
        heads = (self.heads, self.kv_heads, self.kv_heads)
        return Parts(self.runs or 1, token_dim(self.qkv_format), self.interleaved, heads)

    @property
    def window(self) -> Window:
        return Window(self.left, self.right)

    @property
    def groups(self) -> Groups:
        a2a_group, ring = (None if h == ALONE else Workspace.from_handle(h) for h in (self.a2a_group, self.ring))
        return Groups(a2a_group, ring, self.at_once)


def split_fields(order: int, multiple: int, groups: Groups) -> dict[str, Any]:
    """Those of a config that say how sequences are split."""
    a2a_group, ring = (ALONE if level is None else level.handle for level in (groups.a2a_group, groups.ring))
    return {"order": order, "multiple": multiple, "a2a_group": a2a_group, "ring": ring, "at_once": groups.at_once}


class FixedTensors(NamedTuple):
    """Those that get no gradient."""

    cu_queries: Tensor | None = None  # of whole sequences, also where they are split
    cu_keys: Tensor | None = None  # None if the keys lie as the queries do
    longest: Tensor | None = None  # [0, longest query, longest key]: a shape, since these may be symbolic
    query_angles: Tensor | None = None  # this and the next three are `Angles` by which q and k have yet to rotate
    query_positions: Tensor | None = None
    key_angles: Tensor | None = None  # None if the keys rotate as the queries do
    key_positions: Tensor | None = None
    cu_queries_padded: Tensor | None = None  # for TWO_CHUNKS only
    cu_keys_padded: Tensor | None = None
    layer: Tensor | None = None  # the handle by which context-parallel ranks know the caller
    mask: Tensor | None = None
    matters: Tensor | None = None  # on the host: whether `mask` hides more than the window. None if it may
    slopes: Tensor | None = None
    query_indices: Tensor | None = None  # each packed row's in the bias, if that is not its place in its document
    key_indices: Tensor | None = None
    query_padding: Tensor | None = None  # for ONNX only, as in `Packing`
    key_padding: Tensor | None = None

    @property
    def angles(self) -> list[Angles]:
        return Angles.of([self.query_angles, self.query_positions, self.key_angles, self.key_positions])

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.cu_queries, self.cu_queries if self.cu_keys is None else self.cu_keys

    @property
    def lengths(self) -> tuple[int, int]:
        """Bounds on those of packed queries and keys, or 0."""
        return (0, 0) if self.longest is None else (self.longest.shape[1], self.longest.shape[2])

    @property
    def masked(self) -> bool:
        return self.mask is not None and (self.matters is None or bool(self.matters))


def _places(counts: list[int], bounds: Any, given: Any, bottom_right: bool, device: torch.device) -> Any:
    """Of the queries and of the keys, as `BoundScoreMod` takes them."""
    sides = []
    for tokens, offsets, indices in zip(counts, bounds, given):
        if offsets is None:
            place = torch.arange(tokens, device=device)
            document = torch.zeros_like(place)
        else:
            document, place = locate(offsets, tokens)
        sides.append([document, place, place if indices is None else indices])
    if bottom_right:
        queries, keys = (n if ends is None else ends.diff()[sides[0][0]] for n, ends in zip(counts, bounds))
        sides[0][1] = sides[0][1] + (keys - queries)
    return torch.stack(sides[0]), torch.stack(sides[1])


class AttentionCall(NamedTuple):
    config: AttentionConfig
    fixed: FixedTensors
    q: Tensor
    k: Any  # this and v are None under `config.runs`, until the heads are split
    v: Any
    bias: Tensor | None = None
    sinks: Tensor | None = None  # [heads]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The batch, and the queries and the keys of each entry."""
        q, k, qkv_format = self.q.shape, (self.q if self.k is None else self.k).shape, self.config.qkv_format
        if qkv_format == "thd":
            return 1, q[0], k[0]
        return (q[1], q[0], k[0]) if qkv_format == "sbhd" else (q[0], q[1], k[1])

    def softmax(self, seed: Tensor | None = None, **outputs: Any) -> Softmax:
        """`outputs` are `BoundScoreMod`'s."""
        config, fixed, score_mod = self.config, self.fixed, None
        if self.q.is_meta:
            return Softmax(config.scale)
        if self.bias is not None or fixed.slopes is not None or config.softcap or config.return_max_logit:
            terms = self.bias, config.pre_scale, config.softcap, fixed.slopes, config.by_document
            score_mod = BoundScoreMod(*terms, **outputs)
            if score_mod.needs_places and config.order == WHOLE:
                score_mod = score_mod._replace(places=self._places())
        mask = fixed.mask if fixed.masked else None
        return Softmax(config.scale, config.dropout, 0, mask, score_mod=score_mod, drawn=seed).forked(
            config.dropout_stream
        )

    def _places(self) -> tuple[Tensor, Tensor]:
        (_, *counts), fixed, q = self.sizes, self.fixed, self.q
        indices = fixed.query_indices, fixed.key_indices
        empty = partial(q.new_empty, 3, dtype=torch.int64)
        arguments = counts, fixed.bounds, indices, self.config.bottom_right, q.device
        return plan.produce(lambda: (empty(counts[0]), empty(counts[1])), _places, *arguments)

    def segments(self) -> Segment | Packed:
        """For whole sequences."""
        config, (_, queries, keys) = self.config, self.sizes
        if self.fixed.cu_queries is None:
            return Segment(range(queries), range(keys), keys - queries if config.bottom_right else 0)
        return Packed(*self.fixed.bounds, *self.fixed.lengths, config.bottom_right, config.paired)

    def problem(self, groups: Groups) -> Problem:
        """For split ones."""
        fixed, (_, query_tokens, key_tokens) = self.fixed, self.sizes
        offsets = ("q", fixed.cu_queries, fixed.cu_queries_padded)
        queries = keys = self._placement(groups, query_tokens, *offsets)
        if fixed.cu_keys is not None:
            keys = self._placement(groups, key_tokens, "kv", fixed.cu_keys, fixed.cu_keys_padded)
        elif key_tokens != query_tokens:
            keys = self._placement(groups, key_tokens, *offsets)
        return Problem(queries, keys, self.config.window, self.config.bottom_right)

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
