"""The loss of a model whose logits are split over the vocabulary."""

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.functional.vocabulary import Loss, run_cross_entropy
from distfp8.module.arguments import check_sizes
from distfp8.module.embedding import checked_ids
from distfp8.module.split_logits import splitting_group, vocabulary_of


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: dist.ProcessGroup | None = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    return_argmax: bool = False,
    vocab_size: int | None = None,
    token_count: Tensor | int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token's loss in FP32, from this rank's equal share `inp` [..., words] of the logits.

    All ranks of `dist_process_group` pass the same `target` and get the same result. By default it is the group of the
    column-parallel layer that made `inp`, if one did. Words from `vocab_size` on are padding.

    `reduce_loss` gives the mean over the targets that are not `ignore_idx`. `token_count` gives their sum over that
    count instead: see `global_token_count`. `overwrite_input` lets the backward write the gradient over `inp`.
    `return_argmax` adds each token's likeliest word. It can always be captured in a CUDA graph.
    """
    _check_tensors(inp, target)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing} must be from 0 to 1.")
    words, flat = inp.shape[-1], checked_ids("target", target, inp.device).reshape(-1)
    if dist_process_group is None and vocab_size != words:
        dist_process_group = splitting_group(inp)
    rank, ranks, name = _place_in(dist_process_group)
    if vocab_size is None and dist_process_group is not None and ranks > 1:
        vocab_size = vocabulary_of(inp, dist_process_group)
    vocabulary = words * ranks if vocab_size is None else vocab_size
    check_sizes(vocab_size=vocabulary)
    if vocabulary > words * ranks:
        raise ValueError(
            f"vocab_size={vocabulary} is more than the {words} logits on each of {ranks} ranks. "
            "Pass the tensor-parallel group as dist_process_group."
        )
    if token_count is not None:
        token_count = _checked_count(token_count, inp.device)
    elif reduce_loss:
        token_count = (flat != ignore_idx).sum().clamp(min=1)
    overwrite = overwrite_input and inp.is_contiguous() and not torch.compiler.is_compiling()
    how = Loss(rank * words, vocabulary, float(label_smoothing), ignore_idx, name, bool(return_argmax), overwrite)
    losses, best = run_cross_entropy(inp.reshape(-1, words), flat, how)
    loss = losses.view(inp.shape[:-1]) if token_count is None else losses.sum() / token_count
    return loss if best is None else (loss, best.view(inp.shape[:-1]))


def _check_tensors(inp: Tensor, target: Tensor) -> None:
    if hasattr(inp, "device_mesh"):
        raise TypeError("inp is a DTensor. Pass inp.to_local(), and the group that splits its last dimension.")
    if inp.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise TypeError(f"inp is {inp.dtype}, but logits must be float32, bfloat16, float16 or float64.")
    if inp.dim() == 0 or inp.shape[-1] == 0:
        raise ValueError(f"inp has shape {list(inp.shape)}, but needs a last dimension with at least one word.")
    transposed = target.dim() == inp.dim() - 1 and target.shape != inp.shape[:-1]
    if transposed or target.numel() * inp.shape[-1] != inp.numel():
        raise ValueError(
            f"target has shape {list(target.shape)}, but inp of shape {list(inp.shape)} needs {list(inp.shape[:-1])}. "
            "Pass the targets of all the tensor-parallel group's tokens, in the logits' order."
        )


def _place_in(group: dist.ProcessGroup | None) -> tuple[int, int, str | None]:
    """This rank, the number of ranks, and the group's name if there are several."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"dist_process_group={group!r} must be a process group that this rank belongs to, or None. "
            "From a DeviceMesh, take mesh.get_group('tp')."
        )
    return (0, 1, None) if group is None or group.size() == 1 else (group.rank(), group.size(), group.group_name)


def _checked_count(count: Tensor | int, device: torch.device) -> Tensor | int:
    """A count of 0 goes with a sum of 0."""
    if isinstance(count, Tensor):
        if count.numel() == 1 and (count.is_cpu or count.device == device):
            return count.reshape(()).clamp(min=1)
        raise ValueError(f"token_count has shape {list(count.shape)} on {count.device}. Pass one number, on {device}.")
    if not count >= 0:
        raise ValueError(f"token_count={count} must be at least 0.")
    return max(count, 1)
