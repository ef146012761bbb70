"""The loss of a model whose logits are split over the vocabulary."""

import torch.distributed as dist
from torch import Tensor

from distfp8.functional.vocabulary import cross_entropy, place_in, words_of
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
    """`functional.cross_entropy` with Transformer Engine's arguments. It can always be captured in a CUDA graph.

    By default `dist_process_group` is the group of the column-parallel layer that made `inp`, if one did, and
    `vocab_size` leaves out the padding of a `VocabParallelEmbedding`.
    """
    words, group = words_of(inp), dist_process_group
    if group is None and vocab_size != words:
        group = splitting_group(inp)
    if group is not None and place_in("dist_process_group", group)[1] > 1 and vocab_size is None:
        vocab_size = vocabulary_of(inp, group)
    return cross_entropy(
        inp,
        target,
        group=group,
        vocab_size=vocab_size,
        label_smoothing=label_smoothing,
        ignore_idx=ignore_idx,
        reduce_loss=reduce_loss,
        token_count=token_count,
        overwrite_input=overwrite_input,
        return_argmax=return_argmax,
    )
