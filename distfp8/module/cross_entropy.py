"""The loss of a model whose logits are split over the vocabulary.

It finds out whether logits are one rank's share of the vocabulary, and which of their words are padding. Autograd's
graph is proof. Where there is none to follow, the latest tensor-parallel linear is a reason to ask.
"""

import gc
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

import userbuffers
from distfp8._torch import base_of, even_in_a_checkpoint, incoming_gradients
from distfp8.functional.dense import last_linear_of
from distfp8.functional.vocabulary import cross_entropy, place_in, words_of
from userbuffers.workspace import Workspace

# The beginnings of the names of autograd's nodes. The first keep each word in its column, if the width stays.
_KEEPING = (
    *("ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "AsStrided", "Squeeze", "Unsqueeze"),
    *("Transpose", "Permute", "Slice", "Select", "Split", "Unbind", "Index", "Cat", "Stack", "torch::autograd::Copy"),
    *("AddB", "Sub", "Mul", "Div", "Neg", "Tanh", "Clamp", "MaskedFill", "Where", "BackwardHookFunction"),
)
_PRODUCTS = ("Mm", "Addmm", "Bmm")
_MOST_NODES = 64

embeddings: weakref.WeakSet[Any] = weakref.WeakSet()  # whose weight may serve as a head, and their output layers
_heads: weakref.WeakSet[Any] = weakref.WeakSet()  # whose output has been followed to a loss
_compared = WeakIdKeyDictionary()  # the owners of logits that look whole, but differed among the ranks


class _Origin(NamedTuple):
    """A source of the logits. With neither a group nor `whole`, nothing is known."""

    group: dist.ProcessGroup | None = None  # that splits it
    vocabulary: int | None = None  # without the padding
    whole: bool = False  # unless the program has split a plain layer by hand
    owner: object = None  # of a whole one: its weight or its mesh


class _Latest:
    """The latest tensor-parallel linear, if it was a column layer. A row layer after it has used its output up."""

    words = 0  # its output's width
    vocabulary: int | None = None  # if it knows
    layer: weakref.ref[Any] | None = None  # unknown if it was compiled


_latest = _Latest()


def note_output(layer: Any, words: int) -> None:
    """A tensor-parallel linear has run. `words` is a column layer's width on this rank, or 0."""
    vocabulary = layer.__dict__.get("num_embeddings")
    if is_dynamo_compiling():
        even_in_a_checkpoint(_assign, words, vocabulary, None)
    else:
        _assign(words, vocabulary, weakref.ref(layer))


def _assign(words: int, vocabulary: int | None, layer: weakref.ref[Any] | None) -> None:
    _latest.words, _latest.vocabulary, _latest.layer = words, vocabulary, layer


def note_vocabulary(logits: Tensor, vocabulary: int) -> None:
    """On the base's node, since a view's is replaced when it is written to."""
    if not is_dynamo_compiling():
        node: Any = (logits if (base := base_of(logits)) is None else base).grad_fn
        if node is not None:
            node.metadata["vocabulary"] = vocabulary


@torch.compiler.assume_constant_result
def _vocabularies(ranks: int) -> tuple[int, ...]:
    return tuple({each.num_embeddings for each in embeddings if each.tp_size == ranks})


def vocabulary_of(logits: Tensor, group: dist.ProcessGroup) -> int | None:
    """Without the padding, if an embedding or its output layer made these shares. Raises if they are no shares."""
    words, ranks = logits.shape[-1], group.size()
    known = [each for each in _vocabularies(ranks) if (each + ranks - 1) // ranks == words]
    if not is_dynamo_compiling():
        origins = list(_origins(logits))
        if split := [each for each in origins if each.group is not None]:
            return next((each.vocabulary for each in split if each.vocabulary in known), None)
        if owners := [each.owner for each in origins if each.owner is not None]:
            _check_shares(logits, group, owners[0])
            return None
    if known and _latest.words == words:
        return _latest.vocabulary if _latest.vocabulary in known else None
    return known[0] if len(known) == 1 else None


def _check_shares(logits: Tensor, group: dist.ProcessGroup, owner: object) -> None:
    """Only their values tell a head that was split by hand from a whole one. The host reads them once."""
    if owner in _compared or (logits.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    words = logits.shape[-1]
    sums = userbuffers.all_gather(logits.detach().reshape(-1, words).sum(0).float()[None], group).cpu()
    if (sums == sums[0]).all() and (sums != sums[0, 0]).any():
        raise ValueError(
            f"All ranks of dist_process_group have the same {words} logits, which no column-parallel layer made, so "
            "they have every word. Leave dist_process_group out. If they are shares that start equal, say so with "
            f"vocab_size={words * group.size()}."
        )
    _compared[owner] = None


def splitting_group(logits: Tensor) -> dist.ProcessGroup | None:
    """None if they have every word. Raises if that is in doubt."""
    words = logits.shape[-1]
    if is_dynamo_compiling():
        if _latest.words != words:
            return None
    elif not dist.is_initialized():
        return None
    else:
        origins, head = list(_origins(logits)), _latest_layer(words)
        if group := next((each.group for each in origins if each.group is not None), None):
            _heads.update([] if head is None else [head])
            return group
        if _latest.words != words or (origins and all(each.whole for each in origins)):
            return None
        if head in _heads:
            return head.tp_group
        del head
        gc.collect()
        if _latest.layer is not None and _latest.layer() is None:
            _assign(0, None, None)
            return None
    raise ValueError(
        f"A column-parallel layer has just made {words} logits on each rank, but dist_process_group is None. Pass its "
        f"tensor-parallel group. If inp does have every word, say so with vocab_size={words}."
    )


def _latest_layer(words: int) -> Any:
    return _latest.layer() if _latest.layer is not None and _latest.words == words else None


def _origins(logits: Tensor) -> Iterator[_Origin]:
    edges: list[tuple[Any, int]] = [(logits.grad_fn, logits.output_nr)]
    for node, output in edges:
        if node is None or len(edges) > _MOST_NODES:
            yield _Origin()
        elif tuple(incoming_gradients(node)[output].shape[-1:]) != logits.shape[-1:]:
            continue
        elif node.name().startswith(_KEEPING):
            edges += [edge for edge in node.next_functions if edge[0] is not None and edge not in edges]
        else:
            yield _origin(node, output)


def _origin(node: Any, output: int) -> _Origin:
    if (spec := getattr(node, "dtensor_spec", None)) is not None:  # a DTensor's local part
        dims = [dim for dim, placement in enumerate(spec.placements) if placement.is_shard(len(spec.shape) - 1)]
        if not dims:
            return _Origin(whole=True, owner=spec.mesh)
        return _Origin(spec.mesh.get_group(dims[0]) if len(dims) == 1 else None)
    group = None
    if (linear := last_linear_of(node)) is not None and output == 0:
        parallel = linear.parallel
        group = Workspace.from_handle(parallel.group).group if parallel is not None and parallel.column else None
        if "vocabulary" in node.metadata:
            return _Origin(group, node.metadata["vocabulary"], group is None)
    elif not node.name().startswith(_PRODUCTS):
        return _Origin()
    weight = _weight(node)
    for each in embeddings:
        if each.weight is weight and each.tp_group is not None:
            return _Origin(group or each.tp_group, each.num_embeddings)
    return _Origin(group, None, group is None, weight)


def _weight(product: Any) -> Tensor | None:
    """The last trained matrix that it multiplies by."""
    for node, _ in reversed(product.next_functions):
        while node is not None and node.name().startswith(("TBackward", *_KEEPING)):
            node = node.next_functions[0][0]
        if isinstance(held := getattr(node, "variable", None), torch.nn.Parameter) and held.dim() == 2:
            return held
    return None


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
