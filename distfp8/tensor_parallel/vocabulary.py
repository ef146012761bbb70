"""The two ends of a model whose vocabulary is split over a group. All its ranks hold the same ids and targets.

embedding        y = reduce(own words' rows, else 0)             dw = rows of gather(dy), added up by id
cross-entropy    loss = merge(gather(a summary of own logits))   dlogits needs no communication
"""

import torch
from torch import Tensor

import userbuffers
from distfp8._torch import group_named
from distfp8.kernels.library import operation
from distfp8.kernels.vocabulary import (
    Objective,
    Share,
    conclude,
    logit_gradient,
    loss_dtype,
    own_embeddings,
    refuse_where,
    summarize,
)
from distfp8.quantization.agreement import state
from userbuffers.collectives import start_all_gather
from userbuffers.workspace import Workspace

_SAME_CALL = "The ranks of a tensor-parallel group must pass the same tokens and arguments, and equal shares of words."


def _gathered(workspace: Workspace, doing: str, name: str, ids: Tensor, *fields: Tensor) -> Tensor:
    """Every rank's FP64 fields, as [fields, ranks, tokens]. The ids go with them, so that the ranks can compare."""
    state(workspace, doing, _SAME_CALL)
    own = torch.stack([ids.flatten().double(), *fields])[None]
    every = start_all_gather(own, workspace.transport(ids.device)).wait().transpose(0, 1)
    workspace.raise_if_faulted()
    # The NaN of a failed transfer must pass, or it would hide the error that names the peer.
    differs = ((every[0] - every[0, 0]).abs() > 0).any(0)
    reason = "differs between tensor-parallel ranks. Give each all of the group's tokens, also under sequence_parallel."
    refuse_where(differs, ids.flatten(), name, reason)
    return every[1:]


def _fake_embedding(weight: Tensor, ids: Tensor, vocabulary: int, group: int | None, scatter: bool) -> Tensor:
    if group is None or not scatter:
        return weight.new_empty(*ids.shape, weight.shape[1])
    return weight.new_empty(ids.shape[0] // Workspace.from_handle(group).size, *ids.shape[1:], weight.shape[1])


@operation(_fake_embedding)
def embed(weight: Tensor, ids: Tensor, vocabulary: int, group: int | None, scatter: bool) -> Tensor:
    workspace = None if group is None else Workspace.from_handle(group)
    if workspace is not None:
        doing = f"an embedding of {list(ids.shape)} ids among {vocabulary} words, with sequence_parallel={scatter}"
        _gathered(workspace, doing, "ids", ids)
    refuse_where((ids < 0) | (ids >= vocabulary), ids, "ids", f"is outside the vocabulary, 0 to {vocabulary - 1}.")
    if workspace is None:
        return torch.embedding(weight, ids)
    reduce = userbuffers.reduce_scatter if scatter else userbuffers.all_reduce
    return reduce(own_embeddings(ids, weight, workspace.rank * len(weight)), workspace.group)


def _fake_cross_entropy(logits: Tensor, target: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor | None]:
    tokens, dtype = logits.shape[0], loss_dtype(logits.dtype)
    best = target.new_empty(tokens) if rest[-1] else None
    return logits.new_empty(tokens, dtype=dtype), logits.new_empty(2, tokens, dtype=dtype), best


@operation(_fake_cross_entropy)
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    first: int,
    vocabulary: int,
    smoothing: float,
    ignored: int,
    group: str | None,
    argmax: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's loss, what the backward needs of its softmax, and its likeliest word.

    `group` is a process group's name, which the compiler can read where it could not look up a workspace.
    """
    summaries = summarize(Share(logits, target, first, vocabulary))[:, None]
    if group is not None:
        doing = (
            f"a cross-entropy of {list(logits.shape)} logits with vocab_size={vocabulary}, "
            f"label_smoothing={smoothing}, ignore_idx={ignored} and return_argmax={argmax}"
        )
        workspace = Workspace.of(group_named(group))
        summaries = _gathered(workspace, doing, "target", target, *summaries[:, 0])
    loss, softmax, best = conclude(logits, summaries, target, Objective(vocabulary, smoothing, ignored))
    return loss, softmax, best if argmax else None


@operation(lambda logits, *_: logits.new_empty(logits.shape))
def cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    softmax: Tensor,
    dy: Tensor,
    first: int,
    vocabulary: int,
    smoothing: float,
    ignored: int,
    *,
    into: Tensor | None = None,
) -> Tensor:
    """`into` may be the logits."""
    out = logits.new_empty(logits.shape) if into is None else into
    return logit_gradient(Share(logits, target, first, vocabulary), softmax, dy, smoothing, ignored, out)
