"""Ulysses: each rank attends to all of an a2a group's tokens for some of the heads. Between a2a groups, a ring runs.

Heads go in stages, so that one stage's inputs arrive, and another's results leave, during the math.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.context_parallel.ring import Ring, blank, bytes_of, exchange
from distfp8.kernels.attention.merge import Partial, accumulator_dtype, partial_dtype
from distfp8.kernels.attention.rows import Rows
from distfp8.kernels.attention.task import Gradients, Softmax
from distfp8.kernels.attention.task import rows as as_slice
from distfp8.kernels.matrix import E4M3
from distfp8.kernels.quantize import dequantize_rows, quantize_rows
from userbuffers.transports import Pending, Room, Transport

MOST_STAGES = 4
LEAST_STAGE_ROWS = 1 << 17  # tokens x heads; fewer leave SMs idle for longer than the transfers take
NONE = range(0)


class Cargo(NamedTuple):
    tensor: Tensor  # [batch, tokens, heads, head_dim]
    heads: Sequence[range]  # each rank's
    fp8: bool = False  # on the wire, with a scale for each token


class _Mail:
    """The messages of one exchange."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._sends, self._receives = transport, list[tuple[int, Tensor]](), list[tuple[int, Tensor]]()

    def swap(self, peer: int, part: Tensor, tokens: int, heads: int, fp8: bool) -> Callable[[], Tensor]:
        """Send `part` and expect so many tokens and heads of its kind. The result gives them once they are here."""
        if peer == self._transport.rank:
            return lambda: part
        shape, dtype = (len(part), tokens, heads, part.shape[3]), part.dtype
        fp8 = fp8 and dtype.itemsize > 1
        if fp8 and part.numel():
            self._sends += [(peer, each) for each in quantize_rows(part.flatten(2).flatten(0, 1))]
        else:
            self._sends.append((peer, part))
        arrived = part.new_empty(shape, dtype=E4M3 if fp8 else dtype)
        self._receives.append((peer, arrived))
        if not (fp8 and arrived.numel()):
            return lambda: arrived.to(dtype)
        self._receives.append((peer, scale_inv := part.new_empty(len(part) * tokens, dtype=torch.float32)))
        return lambda: dequantize_rows(arrived.view(len(scale_inv), -1), scale_inv, dtype).view(shape)

    def post(self, cargo: list[Cargo], members: list[Rows]) -> Pending[None]:
        tokens, nbytes = max(rows.count for rows in members), 0
        for tensor, heads, fp8 in cargo:
            nbytes += bytes_of(tensor, tokens, max(map(len, heads)), E4M3 if fp8 else None)
            nbytes += 16 * -(-len(tensor) * tokens // 4) * fp8
        return exchange(self._transport, self._sends, self._receives, Room(nbytes))


class AllToAll(NamedTuple):
    """Trades a split of the tokens for a split of the heads, and back. Only real tokens and heads travel."""

    transport: Transport
    own: Rows  # this rank's real tokens
    members: list[Rows]  # where each rank's lie among all of them

    def padded(self, real: Tensor, tokens: int, fill: float = 0) -> Tensor:
        """Undoes `own.take`."""
        if self.own.are_all(tokens):
            return real
        self.own.put(whole := blank(real, tokens).fill_(fill), real)
        return whole

    def to_heads(self, cargo: list[Cargo]) -> Pending[list[Tensor]]:
        """From this rank's real tokens of all heads to all tokens of its heads."""
        mail, rank = _Mail(self.transport), self.transport.rank
        parts = [
            [
                mail.swap(peer, tensor[:, :, as_slice(heads[peer])], rows.count, len(heads[rank]), fp8)
                for peer, rows in enumerate(self.members)
            ]
            for tensor, heads, fp8 in cargo
        ]
        transfer = mail.post(cargo, self.members)

        def finish() -> list[Tensor]:
            transfer.wait()
            wholes = [blank(each[rank](), sum(rows.count for rows in self.members)) for each in parts]
            for whole, each in zip(wholes, parts):
                for rows, part in zip(self.members, each):
                    rows.put(whole, part())
            return wholes

        return Pending(finish)

    def to_tokens(self, cargo: list[Cargo], into: list[Tensor], add: bool) -> Pending[None]:
        """The way back. Each rank's heads are written to their place in `into`, or added there in rank order."""
        mail, tokens = _Mail(self.transport), self.own.count
        parts = [
            (target[:, :, as_slice(heads[peer])], mail.swap(peer, rows.take(tensor), tokens, len(heads[peer]), fp8))
            for (tensor, heads, fp8), target in zip(cargo, into)
            for peer, rows in enumerate(self.members)
        ]
        transfer = mail.post(cargo, self.members)

        def finish() -> None:
            transfer.wait()
            for target, part in parts:
                (target.add_ if add else target.copy_)(part())

        return Pending(finish)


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
            done = len(finished[self.queries.transport.rank])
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
        return softmax.forked(f"stage {number}").of_heads(heads[self.queries.transport.rank].queries)

    def _staged(
        self, by_query: list[tuple[Tensor, bool]], k: Tensor, v: Tensor
    ) -> Iterator[tuple[Heads, list[Tensor], list[Tensor]]]:
        """Each stage's heads of the tensors that go with the queries, and of k and v. The next are on their way."""
        (batch, _, heads, _), transport = by_query[0][0].shape, self.queries.transport
        size, rank = transport.size, transport.rank
        rows = batch * self.tokens * heads // size
        plan = stages(
            heads, k.shape[2], size, max(1, min(MOST_STAGES, rows // LEAST_STAGE_ROWS)), self.ring.transport is None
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
