"""One rank's share of an embedding and of a cross-entropy. It holds the words from `first` on."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK_ELEMENTS = 1 << 24  # logits that are worked on in FP32 at a time, unless one row has more


def refuse_where(wrong: Tensor, values: Tensor, name: str, reason: str) -> None:
    """A GPU checks this by itself, as it does for nn.Embedding, so that the host need not wait."""
    if wrong.is_cuda:
        torch._assert_async(wrong.any().logical_not(), f"distfp8: a value in {name} {reason}")
    elif wrong.any():
        raise ValueError(f"The value {int(values[wrong][0])} in {name} {reason}")


def local_rows(ids: Tensor, first: int, rows: int) -> tuple[Tensor, Tensor]:
    """Each id's row on this rank, or any valid row, and whether another rank holds the id."""
    shifted = ids - first
    local = shifted.clamp(0, rows - 1)
    return local, local != shifted


def own_embeddings(ids: Tensor, weight: Tensor, first: int) -> Tensor:
    """With zeros for the words of other ranks."""
    local, foreign = local_rows(ids, first, len(weight))
    return torch.embedding(weight, local).masked_fill_(foreign[..., None], 0)


def embedding_gradient(dy: Tensor, ids: Tensor, first: int, rows: int, padding_idx: int | None) -> Tensor:
    """Ids that give this rank no gradient go to a spare row, which the kernel skips."""
    local, skipped = local_rows(ids, first, rows)
    skipped = skipped if padding_idx is None else skipped | (ids == padding_idx)
    return torch.ops.aten.embedding_dense_backward(dy, local.masked_fill(skipped, rows), rows + 1, rows, False)[:rows]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _shifted_chunks(logits: Tensor, shift: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, minus their `shift` and in its dtype. Each chunk overwrites the one before."""
    tokens, words = logits.shape
    step = max(1, CHUNK_ELEMENTS // words)
    scratch = shift.new_empty(min(step, tokens), words)
    for start in range(0, tokens, step):
        rows, chunk = slice(start, start + step), scratch[: tokens - start]
        yield rows, torch.sub(logits[rows], shift[rows, None], out=chunk)


class Summary(NamedTuple):
    """Of some words' logits, with an FP64 value for each token."""

    top: Tensor  # the largest
    best: Tensor  # its word, where that was asked for
    mass: Tensor  # the sum of exp(logit - top)
    total: Tensor  # their sum, where that was asked for
    chosen: Tensor  # the target's, or 0 if it is not among these words

    @staticmethod
    def of(logits: Tensor, target: Tensor, first: int, total: bool, best: bool) -> "Summary":
        """`logits` is [tokens, words], without padding, which may leave no word."""
        tokens, words = logits.shape
        sums = logits.new_zeros(2, tokens, dtype=wide(logits.dtype))
        zeros = sums[0].to(torch.float64, copy=True)
        if not words:
            return Summary(zeros - torch.inf, zeros, zeros, zeros, zeros)
        top, place = logits.max(1) if best else (logits.amax(1), zeros)
        shift = top.to(sums.dtype).nan_to_num(torch.nan, torch.inf, 0)  # all of this rank's words may be masked
        for rows, chunk in _shifted_chunks(logits, shift):
            if total:
                torch.sum(chunk, 1, out=sums[1, rows])
            torch.sum(chunk.exp_(), 1, out=sums[0, rows])
        local, foreign = local_rows(target, first, words)
        chosen = logits.gather(1, local[:, None])[:, 0].masked_fill_(foreign, 0)
        mass, shifted_total = sums.double()
        return Summary(
            top.double(), place.double() + first, mass, shifted_total + shift.double() * words, chosen.double()
        )

    def merged(self) -> "Summary":
        """From fields of [ranks, tokens]. Of equal logits the first is the best, and a NaN beats all."""
        top, rank = self.top.max(0)
        mass = (self.mass * (self.top - top).exp()).sum(0)
        return Summary(top, self.best.gather(0, rank[None])[0], mass, self.total.sum(0), self.chosen.sum(0))

    def loss(self, smoothing: float, vocabulary: int) -> Tensor:
        """A term without weight is left out, since it may be infinite."""
        loss = self.mass.log()
        if smoothing < 1:
            loss = loss + (1 - smoothing) * (self.top - self.chosen)
        return loss + smoothing * (self.top - self.total / vocabulary) if smoothing else loss


def write_logit_gradient(
    out: Tensor, logits: Tensor, target: Tensor, softmax: Tensor, dy: Tensor, first: int, spread: float, peak: float
) -> None:
    """(probability - spread - peak at the target) * dy. `softmax` is the whole vocabulary's top and mass.

    `out` may be `logits`.
    """
    top, mass = softmax
    local, foreign = local_rows(target, first, logits.shape[1])
    at_target, everywhere, factor = (mass * -peak).masked_fill_(foreign, 0), mass * spread, dy / mass
    for rows, chunk in _shifted_chunks(logits, top):
        chunk.exp_().scatter_add_(1, local[rows, None], at_target[rows, None])
        if spread:
            chunk.sub_(everywhere[rows, None])
        torch.mul(chunk, factor[rows, None], out=out[rows])
