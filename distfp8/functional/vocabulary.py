"""The embedding and the cross-entropy of a model whose vocabulary is split over a group."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distfp8._torch import group_named
from distfp8.derivatives import first_order_only, higher_order, refuse_transforms, transformed
from distfp8.functional import collectives
from distfp8.functional.inputs import check_sizes
from distfp8.kernels.vocabulary import embedding_gradient
from distfp8.tensor_parallel import vocabulary as passes
from distfp8.tensor_parallel.operations import all_gather
from distfp8.tensor_parallel.uneven import Shares
from userbuffers.workspace import Workspace


def place_in(name: str, group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This rank, and the number of ranks."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"{name}={group!r} must be a process group that this rank belongs to, or None. "
            "From a DeviceMesh, take mesh.get_group('tp')."
        )
    return (0, 1) if group is None else (group.rank(), group.size())


def _checked_vocabulary(vocab_size: int | None, words: int, ranks: int, what: str) -> int:
    if vocab_size is None:
        return words * ranks
    check_sizes(vocab_size=vocab_size)
    if vocab_size > words * ranks:
        raise ValueError(
            f"vocab_size={vocab_size} is more than the {words} {what} on each of {ranks} ranks. "
            "Pass the tensor-parallel group that splits them."
        )
    return vocab_size


def _checked_ids(name: str, ids: Tensor, device: torch.device) -> Tensor:
    """As int64."""
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} is {ids.dtype}, but must be int64 or int32.")
    if ids.device != device:
        remedy = "Call the layer's reset_parameters()" if device.type == "meta" else "Move it"
        raise ValueError(f"{name} is on {ids.device}, but is needed on {device}. {remedy}.")
    return ids.long()


class _Lookup(NamedTuple):
    first: int  # this rank's first word
    vocabulary: int
    padding_idx: int | None
    group: int | None  # a workspace's handle
    scatter: bool


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, lookup: _Lookup) -> Tensor:
        ctx.lookup, ctx.rows = lookup, weight.shape[0]
        ctx.save_for_backward(ids)
        return passes.embed(weight, ids, lookup.vocabulary, lookup.group, lookup.scatter)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (ids,), lookup = ctx.saved_tensors, ctx.lookup
        if lookup.group is not None and higher_order(dy):
            dy = (collectives.gathered if lookup.scatter else collectives.shared)(dy, lookup.group)
        elif lookup.scatter:
            dy = all_gather(dy, lookup.group)
        return embedding_gradient(dy, ids, lookup.first, ctx.rows, lookup.padding_idx), None, None


@torch.compiler.assume_constant_result
def _handle_named(group_name: str) -> int:
    return Workspace.of(group_named(group_name)).handle


def _handle_of(group: Any) -> int:
    """The compiler can read a group's name, but cannot look up its workspace."""
    return _handle_named(group.group_name) if is_dynamo_compiling() else Workspace.of(group).handle


def embedding(
    ids: Tensor,
    weight: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
    padding_idx: int | None = None,
    sequence_parallel: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding`, where `weight` [words, features] is this rank's equal share of the rows.

    All ranks of `group` pass the same `ids` and get the same result or, with `sequence_parallel`, their part of its
    dimension 0. Rows from `vocab_size` on are padding, which no id may name. That of `padding_idx` gets no gradient.
    """
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}, but must be [words, features], with a word or more.")
    (rank, ranks), words, ids = place_in("group", group), weight.shape[0], _checked_ids("ids", ids, weight.device)
    vocabulary = _checked_vocabulary(vocab_size, words, ranks, "rows")
    if padding_idx is not None and not -vocabulary <= padding_idx < vocabulary:
        raise ValueError(f"padding_idx={padding_idx} is not one of the {vocabulary} words.")
    padding_idx = None if padding_idx is None else padding_idx % vocabulary
    scatter = bool(sequence_parallel) and ranks > 1
    if scatter and ids.dim() == 0:
        raise ValueError("sequence_parallel=True splits dimension 0, but the ids have no dimensions.")
    if ranks == 1 and transformed(weight):
        return torch.nn.functional.embedding(ids, weight, padding_idx)
    refuse_transforms("an embedding that is split among ranks", weight)
    handle = None if ranks == 1 else _handle_of(group)
    lookup = _Lookup(rank * words, vocabulary, padding_idx, handle, scatter)
    if handle is None or not (scatter and ids.shape[0] % ranks):
        return _Embed.apply(weight, ids, lookup)
    shares = Shares.of_whole(ids.shape[0], handle)
    return shares.trimmed(_Embed.apply(weight, shares.padded(ids, True), lookup), False)


class _Loss(NamedTuple):
    first: int
    vocabulary: int
    smoothing: float
    ignored: int
    group: str | None  # a process group's name
    argmax: bool
    overwrite: bool  # the logits with their gradient


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, loss: _Loss) -> tuple[Tensor, Tensor | None]:
        losses, softmax, best = passes.cross_entropy(logits, target, *loss[:-1])
        ctx.loss = loss
        ctx.save_for_backward(logits, target, softmax)
        return losses, best

    @staticmethod
    @first_order_only("parallel_cross_entropy")
    def backward(ctx: Any, dy: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (logits, target, softmax), loss = ctx.saved_tensors, ctx.loss
        arguments: Any = (logits, target, softmax, dy, *loss[:4])
        if not loss.overwrite:
            return passes.cross_entropy_backward(*arguments), None, None
        torch.autograd.graph.increment_version(logits)  # so that whatever else saved them raises
        return passes.cross_entropy_backward(*arguments, into=logits.detach()), None, None


def cross_entropy(
    inp: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
    label_smoothing: float = 0.0,
    ignore_idx: int = -100,
    reduce_loss: bool = False,
    token_count: Tensor | int | None = None,
    overwrite_input: bool = False,
    return_argmax: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token's loss in FP32, from this rank's equal share `inp` [..., words] of the logits.

    All ranks of `group` pass the same `target` and get the same result. Without a group, `inp` has every word. Words
    from `vocab_size` on are padding.

    `reduce_loss` gives the mean over the targets that are not `ignore_idx`. `token_count` gives their sum over that
    count instead: see `global_token_count`. `overwrite_input` lets the backward write the gradient over `inp`.
    `return_argmax` adds each token's likeliest word.
    """
    words, (rank, ranks) = words_of(inp), place_in("group", group)
    vocabulary, flat = _checked_vocabulary(vocab_size, words, ranks, "logits"), _checked_target(target, inp)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing} must be from 0 to 1.")
    if token_count is not None:
        token_count = _checked_count(token_count, inp.device)
    elif reduce_loss:
        token_count = (flat != ignore_idx).sum().clamp(min=1)
    refuse_transforms("parallel_cross_entropy", inp)
    name = None if group is None or ranks == 1 else group.group_name
    overwrite = overwrite_input and inp.is_contiguous() and not torch.compiler.is_compiling()
    how = _Loss(rank * words, vocabulary, float(label_smoothing), ignore_idx, name, bool(return_argmax), overwrite)
    losses, best = _CrossEntropy.apply(inp.reshape(-1, words), flat, how)
    loss = losses.view(inp.shape[:-1]) if token_count is None else losses.sum() / token_count
    return loss if best is None else (loss, best.view(inp.shape[:-1]))


def words_of(inp: Tensor) -> int:
    """Raises unless it can be a share of the logits."""
    if hasattr(inp, "device_mesh"):
        raise TypeError("inp is a DTensor. Pass inp.to_local(), and the group that splits its last dimension.")
    if inp.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise TypeError(f"inp is {inp.dtype}, but logits must be float32, bfloat16, float16 or float64.")
    if inp.dim() == 0 or inp.shape[-1] == 0:
        raise ValueError(f"inp has shape {list(inp.shape)}, but needs a last dimension with at least one word.")
    return inp.shape[-1]


def _checked_target(target: Tensor, inp: Tensor) -> Tensor:
    """As a vector."""
    transposed = target.dim() == inp.dim() - 1 and target.shape != inp.shape[:-1]
    if transposed or target.numel() * inp.shape[-1] != inp.numel():
        raise ValueError(
            f"target has shape {list(target.shape)}, but inp of shape {list(inp.shape)} needs {list(inp.shape[:-1])}. "
            "Pass the targets of all the tensor-parallel group's tokens, in the logits' order."
        )
    return _checked_ids("target", target, inp.device).reshape(-1)


def _checked_count(count: Tensor | int, device: torch.device) -> Tensor | int:
    """A count of 0 goes with a sum of 0."""
    if isinstance(count, Tensor):
        if count.numel() == 1 and (count.is_cpu or count.device == device):
            return count.reshape(()).clamp(min=1)
        raise ValueError(f"token_count has shape {list(count.shape)} on {count.device}. Pass one number, on {device}.")
    if not count >= 0:
        raise ValueError(f"token_count={count} must be at least 0.")
    return max(count, 1)
