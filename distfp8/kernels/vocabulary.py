"""One rank's share of an embedding and of a cross-entropy. It holds the words from `first` on.

Its logits are [tokens, words], and padding starts at word `vocabulary`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.kernels import native

CHUNK_ELEMENTS = 1 << 24  # logits that the references work on in FP32 at a time, unless one row has more


def refuse_where(wrong: Tensor, values: Tensor, name: str, reason: str) -> None:
    """A GPU checks this by itself, as it does for nn.Embedding, so that the host need not wait."""
    if wrong.is_cuda:
        assert_async(wrong.any().logical_not(), f"distfp8: a value in {name} {reason}")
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


def loss_dtype(dtype: torch.dtype) -> torch.dtype:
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
    best: Tensor  # its word
    mass: Tensor  # the sum of exp(logit - top)
    total: Tensor  # their sum
    chosen: Tensor  # the target's, or 0 if it is not among these words


class Share(NamedTuple):
    logits: Tensor
    target: Tensor
    first: int  # the word of the first column
    vocabulary: int

    @property
    def words(self) -> int:
        """Without padding, which may leave none."""
        return min(max(0, self.vocabulary - self.first), self.logits.shape[1])

    def dense(self) -> "Share":
        return self._replace(logits=native.with_dense_rows(self.logits), target=self.target.contiguous())

    def for_kernel(self) -> tuple[Tensor, int, int, int]:
        return self.logits, self.words, self.first, self.target.data_ptr()


def summarize_reference(share: Share) -> Summary:
    logits, words = share.logits[:, : share.words], share.words
    sums = logits.new_zeros(2, len(logits), dtype=loss_dtype(logits.dtype))
    if not words:
        zeros = sums[0].double()
        return Summary(zeros - torch.inf, zeros, zeros, zeros, zeros)
    top, place = logits.max(1)
    shift = top.to(sums.dtype).nan_to_num(torch.nan, torch.inf, 0)  # all of this rank's words may be masked
    for rows, chunk in _shifted_chunks(logits, shift):
        torch.sum(chunk, 1, out=sums[1, rows])
        torch.sum(chunk.exp_(), 1, out=sums[0, rows])
    local, foreign = local_rows(share.target, share.first, words)
    chosen = logits.gather(1, local[:, None])[:, 0].masked_fill_(foreign, 0)
    mass, total = sums.double()
    return Summary(top.double(), place.double() + share.first, mass, total + shift.double() * words, chosen.double())


def summarize(share: Share) -> Tensor:
    """A `Summary`'s fields, stacked."""
    if not native.runs_kernels(share.logits):
        return torch.stack(summarize_reference(share))
    share = share.dense()
    fields = share.logits.new_empty(len(Summary._fields), len(share.logits), dtype=torch.float64)
    native.kernels.summarize_logits(share.for_kernel(), fields.data_ptr(), fields)
    return fields


class Objective(NamedTuple):
    vocabulary: int
    smoothing: float
    ignored: int


def conclude_reference(summaries: Tensor, target: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    each, (vocabulary, smoothing, ignored) = Summary(*summaries), objective
    reason = f"is outside the vocabulary, 0 to {vocabulary - 1}, and is not ignore_idx={ignored}."
    refuse_where((target != ignored) & ((target < 0) | (target >= vocabulary)), target, "target", reason)
    top, rank = each.top.max(0)  # of equal logits the first is the best, and a NaN beats all
    mass = (each.mass * (each.top - top).exp()).sum(0)
    loss = mass.log()  # a term without weight is left out, since it may be infinite
    if smoothing < 1:
        loss += (1 - smoothing) * (top - each.chosen.sum(0))
    if smoothing > 0:
        loss += smoothing * (top - each.total.sum(0) / vocabulary)
    return loss.masked_fill_(target == ignored, 0), torch.stack([top, mass]), each.best.gather(0, rank[None])[0].long()


def conclude(logits: Tensor, summaries: Tensor, target: Tensor, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    """From [fields, ranks, tokens]: each token's loss, its softmax's top and mass, and its likeliest word."""
    if not native.runs_kernels(logits):
        loss, softmax, best = conclude_reference(summaries, target, objective)
        return loss.to(loss_dtype(logits.dtype)), softmax.to(loss_dtype(logits.dtype)), best
    (_, ranks, tokens), target = summaries.shape, target.contiguous()
    loss, softmax = (logits.new_empty(shape, dtype=torch.float32) for shape in ((tokens,), (2, tokens)))
    source, best = (summaries.data_ptr(), ranks, tokens, *summaries.stride()[:2]), target.new_empty(tokens)
    results = loss.data_ptr(), softmax.data_ptr(), best.data_ptr()
    native.kernels.conclude_loss(source, target.data_ptr(), *objective, *results, loss)
    return loss, softmax, best


def logit_gradient_reference(
    share: Share, softmax: Tensor, dy: Tensor, smoothing: float, ignored: int, out: Tensor
) -> Tensor:
    (top, mass), words = softmax, share.words
    if words:
        local, foreign = local_rows(share.target, share.first, words)
        at_target, factor = (mass * (smoothing - 1)).masked_fill_(foreign, 0), dy / mass
        for rows, chunk in _shifted_chunks(share.logits[:, :words], top):
            chunk.exp_().scatter_add_(1, local[rows, None], at_target[rows, None])
            if smoothing:
                chunk.sub_(mass[rows, None], alpha=smoothing / share.vocabulary)
            torch.mul(chunk, factor[rows, None], out=out[rows, :words])
    out[:, words:].zero_()
    return out.masked_fill_((share.target == ignored)[:, None], 0)


def logit_gradient(share: Share, softmax: Tensor, dy: Tensor, smoothing: float, ignored: int, out: Tensor) -> Tensor:
    """`softmax` is the whole vocabulary's top and mass. `out` is contiguous, and may be the logits.

    Padding and ignored tokens get zeros, whatever their logits.
    """
    if not native.runs_kernels(share.logits):
        return logit_gradient_reference(share, softmax, dy, smoothing, ignored, out)
    share, softmax, dy = share.dense(), softmax.contiguous(), dy.contiguous()
    weights = smoothing / share.vocabulary, 1 - smoothing
    native.kernels.logit_gradient(
        share.for_kernel(), softmax.data_ptr(), dy.data_ptr(), *weights, ignored, out.data_ptr(), out
    )
    return out
