"""One rank's share of an embedding. It holds the words from `first` on."""

import torch
from torch import Tensor

from distfp8._torch import assert_async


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
