"""Attention in PyTorch's own operations: the specification, and the backend that takes anything.

It works in FP32 tiles, so memory is linear in the length. Inside, the query heads that share a KV head are
neighbouring rows of one matrix, [batch * KV heads, tokens * group, head_dim], so K and V are never repeated.
Scores are kept in base 2: on a CPU, exp takes a slow path for masked entries and exp2 does not.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.attention.merge import Partial, accumulator_dtype
from distfp8.kernels.attention.task import LOG2_E, Band, BoundScoreMod, Gradients, Packed, Task, rows

# Queries and keys per tile. A CPU wants tiles that stay in cache, and a GPU wants few launches.
_CPU_TILE, _GPU_TILE = (64, 512), (512, 1024)

Power = Callable[[Tensor], Tensor]  # of two, for a tile's logits, which it may overwrite


class _Tile(NamedTuple):
    queries: slice  # of the grouped rows
    keys: slice
    scores: Tensor  # [batch * KV heads, queries * group, keys], -inf where hidden
    kept: Tensor | None  # dropout's factor for each score
    first: bool  # no earlier tile has these queries
    terms: BoundScoreMod | None  # of these rows
    derivative: Tensor | None  # of their cap


def _bounds(name: str, cu_seqlens: Tensor, tokens: int, longest: int) -> list[range]:
    bounds = cu_seqlens.tolist()
    if bounds[0] != 0 or bounds != sorted(bounds) or bounds[-1] > tokens:
        raise ValueError(f"cu_seqlens_{name}={bounds} must start at 0, never fall, and end within {tokens} tokens.")
    documents = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
    if 0 < longest < (needed := max(map(len, documents))):
        raise ValueError(f"max_seqlen_{name}={longest} is less than the longest sequence. Pass {needed} or more.")
    return documents


def _documents(packed: Packed, band: Band, queries: int, keys: int) -> Iterator[tuple[range, range, Band]]:
    query_spans = _bounds("q", packed.cu_queries, queries, packed.longest_query)
    for query_span, key_span in zip(query_spans, _bounds("kv", packed.cu_keys, keys, packed.longest_key)):
        yield query_span, key_span, band.shifted(len(key_span) - len(query_span) if packed.bottom_right else 0)


def _blocks(task: Task, queries: int, keys: int, height: int, width: int) -> Iterator[tuple[range, range, Band]]:
    """The rows of q and of k in each tile that the band touches, and the band within that tile."""
    whole = [(range(queries), range(keys), task.band)]
    for query_span, key_span, band in _documents(task.packed, task.band, queries, keys) if task.packed else whole:
        for top in range(0, len(query_span), height):
            down = range(len(query_span))[top : top + height]
            seen = band.keys_seen(down, len(key_span))
            for left in range(0, len(seen), width):
                across = seen[left : left + width]
                yield query_span[rows(down)], key_span[rows(across)], band.within(down, across)


def _hide(scores: Tensor, band: Band) -> None:
    """`scores` is [..., queries, group, keys]. Only the columns that an edge crosses are touched."""
    height, width = scores.shape[-3], scores.shape[-1]
    if band.high is not None:
        start = max(0, band.high + 1)
        above = scores.new_ones(height, width - start, dtype=torch.bool).triu_(band.high + 1 - start)
        scores[..., start:].masked_fill_(above[:, None], -math.inf)
    if band.low is not None:
        stop = min(width, height - 1 + band.low)
        below = scores.new_ones(height, stop, dtype=torch.bool).tril_(band.low - 1)
        scores[..., :stop].masked_fill_(below[:, None], -math.inf)


def _tiles(q: Tensor, k: Tensor, shape: torch.Size, task: Task) -> Iterator[_Tile]:
    """Scores of grouped q, whose own shape was `shape`. The fixed order makes dropout repeat in backward."""
    (batch, tokens, heads, _), softmax = shape, task.softmax
    kv_heads = len(k) // batch
    group, previous = heads // kv_heads, None
    generator = torch.Generator(q.device).manual_seed(softmax.whole_seed()) if softmax.dropout else None
    for queries, keys, band in _blocks(task, tokens, k.shape[1], *(_CPU_TILE if q.is_cpu else _GPU_TILE)):
        mask = None if softmax.mask is None else softmax.mask[:, :, rows(queries), rows(keys)]
        if mask is not None and mask.is_cpu and mask.all():  # on a GPU, asking would stall the host
            continue
        down = slice(queries.start * group, queries.stop * group)
        scores = torch.bmm(q[:, down], k[:, rows(keys)].mT)
        by_head = scores.view(batch, kv_heads, len(queries), group, len(keys))
        terms = None if softmax.score_mod is None else softmax.score_mod.of_rows(rows(queries), rows(keys))
        derivative = None if terms is None else terms.apply_(by_head.transpose(2, 3), softmax.scale)
        _hide(by_head, band)
        if mask is not None:
            by_head.masked_fill_(mask.unflatten(1, (kv_heads, group)).transpose(2, 3), -math.inf)
        kept = None
        if generator is not None:
            kept = torch.empty_like(scores).uniform_(generator=generator).ge_(softmax.dropout).div_(1 - softmax.dropout)
        yield _Tile(down, rows(keys), scores, kept, queries != previous, terms, derivative)
        previous = queries


def _by_head(scores: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A view of a tile as [batch, KV heads, group, queries, keys]."""
    return scores.view(len(q), k.shape[2], -1, q.shape[2] // k.shape[2], scores.shape[2]).transpose(2, 3)


def grouped(tensor: Tensor, kv_heads: int) -> Tensor:
    """A high-precision copy of [batch, tokens, heads, head_dim] as [batch * KV heads, tokens * group, head_dim]."""
    by_head = tensor.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    copy = by_head.to(accumulator_dtype(tensor), copy=True, memory_format=torch.contiguous_format)
    return copy.flatten(2, 3).flatten(0, 1)


def ungrouped(tensor: Tensor, like: Tensor) -> Tensor:
    batch, tokens, heads, _ = like.shape
    return tensor.unflatten(1, (tokens, -1)).unflatten(0, (batch, -1)).transpose(1, 2).reshape(batch, tokens, heads, -1)


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task, power: Power = Tensor.exp2_) -> Partial:
    queries, keys, values = (grouped(tensor, k.shape[2]) for tensor in (q, k, v))
    queries.mul_(task.softmax.scale * LOG2_E)
    floor = torch.finfo(queries.dtype).min  # finite, so that a hidden score less its row's peak is still -inf
    out = queries.new_zeros(*queries.shape[:2], v.shape[-1])
    peaks, totals = torch.full_like(out[..., :1], floor), torch.zeros_like(out[..., :1])
    for tile in _tiles(queries, keys, q.shape, task):
        peak, total, sums = peaks[:, tile.queries], totals[:, tile.queries], out[:, tile.queries]
        if tile.terms is not None:
            tile.terms.watch(_by_head(tile.scores, q, k))
        # Whole bits, so that an inexact `power` errs alike under any tiling.
        raised = torch.maximum(peak, tile.scores.amax(-1, keepdim=True).ceil_())
        if not tile.first:
            decay = (peak - raised).exp2_()
            total.mul_(decay)
            sums.mul_(decay)
        peak.copy_(raised)
        weights = power(tile.scores.sub_(raised))
        total.add_(weights.sum(-1, keepdim=True))
        sums.add_(torch.bmm(weights if tile.kept is None else weights.mul_(tile.kept), values[:, tile.keys]))
    if task.softmax.score_mod is not None:
        hidden = peaks < task.softmax.score_mod.least_logit(peaks.dtype) * LOG2_E
        totals.masked_fill_(hidden, 0)
        out.masked_fill_(hidden, 0)
    lse = totals.log2().add_(peaks).div_(LOG2_E)
    out.div_(totals.clamp_(min=0.25))  # the peak's own weight is more, so this changes only empty rows
    return Partial(ungrouped(out, q), ungrouped(lse, q).squeeze(-1).transpose(1, 2))


def score_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task, power: Power = Tensor.exp2_
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """For each tile: its grouped queries and its keys, its weights after dropout, and its scores' gradients."""
    kv_heads = k.shape[2]
    grads, queries, keys, values = (grouped(tensor, kv_heads) for tensor in (grad, q, k, v))
    lse = grouped(result.lse.transpose(1, 2).unsqueeze(-1), kv_heads).mul_(LOG2_E)
    lse.masked_fill_(lse == -math.inf, math.inf)  # gives an empty row weights of 0
    expected = grouped(result.out, kv_heads).mul_(grads).sum(-1, keepdim=True)
    for tile in _tiles(queries.mul_(task.softmax.scale * LOG2_E), keys, q.shape, task):
        weights = power(tile.scores.sub_(lse[:, tile.queries]))
        d_weights = torch.bmm(grads[:, tile.queries], values[:, tile.keys].mT)
        if tile.kept is not None:
            d_weights.mul_(tile.kept)
        d_scores = d_weights.sub_(expected[:, tile.queries]).mul_(weights)
        if tile.terms is not None:
            tile.terms.backward_(_by_head(d_scores, q, k), tile.derivative, task.softmax.scale)
        yield tile.queries, tile.keys, weights if tile.kept is None else weights.mul_(tile.kept), d_scores


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    grads, queries, keys = (grouped(tensor, k.shape[2]) for tensor in (grad, q, k))
    dq, dk, dv = torch.zeros_like(queries), torch.zeros_like(keys), keys.new_zeros(*keys.shape[:2], v.shape[3])
    for down, across, weights, d_scores in score_gradients(grad, q, k, v, result, task):
        dq[:, down].add_(torch.bmm(d_scores, keys[:, across]), alpha=task.softmax.scale)
        dk[:, across].add_(torch.bmm(d_scores.mT, queries[:, down]), alpha=task.softmax.scale)
        dv[:, across].add_(torch.bmm(weights.mT, grads[:, down]))
    return ungrouped(dq, q), ungrouped(dk, k), ungrouped(dv, v)
