"""Ulysses: each rank attends to all of an a2a group's tokens for some of the heads. Between a2a groups, a ring runs.

Heads go in stages, so that one stage's inputs arrive, and another's results leave, during the math.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from distfp8.context_parallel.all_to_all import AllToAll, Cargo
from distfp8.context_parallel.link import blank
from distfp8.context_parallel.ring import Ring
from distfp8.kernels.attention.merge import Partial, accumulator_dtype, partial_dtype
from distfp8.kernels.attention.task import Gradients, Softmax
from userbuffers.transports import Pending

MOST_STAGES = 4
LEAST_STAGE_ROWS = 1 << 17  # tokens x heads; fewer leave SMs idle for longer than the transfers take
NONE = range(0)


class Stage(NamedTuple):
    """Heads that one call of the primitive can take: each of the key heads serves equally many of the queries'."""

    queries: range = NONE
    keys: range = NONE
    fetched: range = NONE  # the keys, unless the stage before has them already
    finished: range = NONE  # the keys, unless the next stage needs them too


Heads = tuple[Stage, ...]  # one stage's, on each rank


def _cut(span: range, parts: int) -> list[range]:
    ends = (span.start - (-len(span) * part // parts) for part in range(parts + 1))
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def _query_blocks(own: range, group: int, parts: int, share_keys: bool) -> list[range]:
    """The rest of a group, whole groups in up to `parts` pieces, and the start of a group."""
    whole = range(-(-own.start // group), own.stop // group)
    if own.start // group == (own.stop - 1) // group:
        blocks = _cut(own, parts if share_keys else 1)
    else:
        middle = [range(piece.start * group, piece.stop * group) for piece in _cut(whole, parts)]
        blocks = [range(own.start, whole.start * group), *middle, range(whole.stop * group, own.stop)]
    return [block for block in blocks if block and own]


@functools.lru_cache(32)
def stages(heads: int, kv_heads: int, size: int, parts: int, share_keys: bool) -> list[Heads]:
    """Each stage's heads on each rank. Query heads are dealt out evenly, and a key head goes to all who need it.

    With `share_keys`, one key head may be used in several stages.
    """
    group, columns = heads // kv_heads, []
    for own in _cut(range(heads), size):
        blocks = _query_blocks(own, group, parts, share_keys)
        keys = [NONE, *(range(block.start // group, -(-block.stop // group)) for block in blocks), NONE]
        columns.append(
            [
                Stage(block, now, NONE if now == before else now, NONE if now == after else now)
                for block, before, now, after in zip(blocks, keys, keys[1:], keys[2:])
            ]
        )
    return list(itertools.zip_longest(*columns, fillvalue=Stage()))


def _by_token(lse: Tensor) -> Tensor:
    return lse.transpose(1, 2)[..., None]


class Ulysses(NamedTuple):
    queries: AllToAll
    keys: AllToAll
    ring: Ring
    tokens: int  # of the smallest a2a group, since all must take the same stages
    fp8: bool  # for Q, V and the output. K is the most sensitive, and gradients have the widest range.

    def forward(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Partial:
        queries = self.queries.own.take(q)
        out = queries.new_empty(*queries.shape[:3], v.shape[3], dtype=softmax.dtype_of(q))
        lse = queries.new_empty(*queries.shape[:3], 1, dtype=accumulator_dtype(q))
        leaving: Pending[None] = Pending(lambda: None)
        for number, (heads, (qs,), (ks, vs)) in enumerate(self._staged([(queries, self.fp8)], k, v)):
            part, own = self.ring.forward(qs, ks, vs, self._softmax(softmax, number, heads)), [h.queries for h in heads]
            leaving.wait()
            cargo = [Cargo(part.out.to(softmax.dtype_of(q)), own, self.fp8), Cargo(_by_token(part.lse), own)]
            leaving = self.queries.to_tokens(cargo, [out, lse], add=False)
        leaving.wait()
        lse = self.queries.padded(lse, q.shape[1], float("-inf"))
        return Partial(self.queries.padded(out, q.shape[1]), lse[..., 0].transpose(1, 2))

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, softmax: Softmax) -> Gradients:
        """The inputs are traded again, so that a rank holds nothing but its own tokens between the two passes."""
        inputs = [(q, self.fp8), (result.out, self.fp8), (grad, False), (_by_token(result.lse), False)]
        dq = blank(q, self.queries.own.count, softmax.dtype_of(q))
        dk, dv = (blank(tensor, self.keys.own.count, accumulator_dtype(q)).zero_() for tensor in (k, v))
        leaving: list[Pending[None]] = []
        carried: list[Tensor] = []  # the gradients of keys that the next stage uses too
        staged = self._staged([(self.queries.own.take(tensor), fp8) for tensor, fp8 in inputs], k, v)
        for number, (heads, (qs, out, grads, lse), (ks, vs)) in enumerate(staged):
            whole = Partial(out, lse[..., 0].transpose(1, 2))
            part, *shares = self.ring.backward(grads, qs, ks, vs, whole, self._softmax(softmax, number, heads))
            shares = [total.add_(share) for total, share in zip(carried, shares)] or shares
            finished = [h.finished for h in heads]
            done = len(finished[self.queries.link.transport.rank])
            carried = [] if done == ks.shape[2] else [share.to(accumulator_dtype(q)) for share in shares]
            for transfer in leaving:
                transfer.wait()
            key_cargo = [Cargo(share[:, :, :done].to(partial_dtype(k, softmax)), finished) for share in shares]
            leaving = [
                self.queries.to_tokens(
                    [Cargo(part.to(softmax.dtype_of(q)), [h.queries for h in heads])], [dq], add=False
                ),
                self.keys.to_tokens(key_cargo, [dk, dv], add=True),
            ]
        for transfer in leaving:
            transfer.wait()
        return self.queries.padded(dq, q.shape[1]), self.keys.padded(dk, k.shape[1]), self.keys.padded(dv, v.shape[1])

    def _softmax(self, softmax: Softmax, number: int, heads: Heads) -> Softmax:
        return softmax.forked(f"stage {number}").of_heads(heads[self.queries.link.transport.rank].queries)

    def _staged(
        self, by_query: list[tuple[Tensor, bool]], k: Tensor, v: Tensor
    ) -> Iterator[tuple[Heads, list[Tensor], list[Tensor]]]:
        """Each stage's heads of the tensors that go with the queries, and of k and v. The next are on their way."""
        (batch, _, heads, _), transport = by_query[0][0].shape, self.queries.link.transport
        size, rank = transport.size, transport.rank
        rows = batch * self.tokens * heads // size
        plan = stages(
            heads, k.shape[2], size, max(1, min(MOST_STAGES, rows // LEAST_STAGE_ROWS)), self.ring.link is None
        )
        k, v = self.keys.own.take(k), self.keys.own.take(v)

        def start(stage: Heads) -> list[Pending[list[Tensor]]]:
            own, fetched = [h.queries for h in stage], [h.fetched for h in stage]
            return [
                self.queries.to_heads([Cargo(tensor, own, fp8) for tensor, fp8 in by_query]),
                self.keys.to_heads([Cargo(k, fetched), Cargo(v, fetched, self.fp8)]),
            ]

        arriving, held = start(plan[0]), list[Tensor]()
        for number, stage in enumerate(plan):
            queries, keys = (transfer.wait() for transfer in arriving)
            held = keys if stage[rank].fetched == stage[rank].keys else held
            arriving = start(plan[number + 1]) if number + 1 < len(plan) else []
            yield stage, queries, held
