"""Finds out whether logits that came without a group are one rank's share of the vocabulary.

Autograd's graph is proof. Where there is none to follow, the latest tensor-parallel linear is a reason to ask.
"""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as even_in_a_checkpoint
from torch.compiler import is_dynamo_compiling

from distfp8.blocks.dense_plan import Plan
from userbuffers.workspace import Workspace

# The beginnings of the names of autograd's nodes. The first keep each word in its column, if the width stays.
_KEEPING = (
    *("ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "AsStrided", "Squeeze", "Unsqueeze"),
    *("Transpose", "Permute", "Slice", "Select", "Split", "Unbind", "Index", "Cat", "Stack", "torch::autograd::Copy"),
    *("AddB", "Sub", "Mul", "Div", "Neg", "Tanh", "Clamp", "MaskedFill", "Where", "BackwardHookFunction"),
)
_PRODUCTS = ("Mm", "Addmm", "Bmm")
_MOST_NODES = 64

embeddings: weakref.WeakSet[Any] = weakref.WeakSet()  # whose weight may serve as a head
_heads: weakref.WeakSet[Any] = weakref.WeakSet()  # whose output has been followed to a loss


class _Latest:
    """The latest tensor-parallel linear, if it was a column layer. A row layer after it has used its output up."""

    words = 0  # its output's width
    vocabulary: int | None = None  # if it knows
    layer: weakref.ref[Any] | None = None  # unknown if it was compiled
    output_layer = (0, 0)  # the width and the vocabulary of the latest that knew, whatever has run since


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
    if vocabulary is not None:
        _latest.output_layer = (words, vocabulary)


def vocabulary_of(words: int) -> int | None:
    """Without the padding, if an embedding's output layer made the latest logits of this width."""
    if _latest.words == words:
        return _latest.vocabulary
    return _latest.output_layer[1] if _latest.output_layer[0] == words else None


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
        if group := next((each for each in origins if isinstance(each, dist.ProcessGroup)), None):
            _heads.update([] if head is None else [head])
            return group
        if _latest.words != words or (origins and all(origins)):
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


def _origins(logits: Tensor) -> Iterator[dist.ProcessGroup | bool]:
    """For each source of the logits: the group that splits it, or else whether it is known to be whole."""
    edges: list[tuple[Any, int]] = [(logits.grad_fn, logits.output_nr)]
    for node, output in edges:
        if node is None or len(edges) > _MOST_NODES:
            yield False
        elif tuple(node._input_metadata[output].shape[-1:]) != logits.shape[-1:]:
            continue
        elif node.name().startswith(_KEEPING):
            edges += [edge for edge in node.next_functions if edge[0] is not None and edge not in edges]
        else:
            yield _origin(node, output)


def _origin(node: Any, output: int) -> dist.ProcessGroup | bool:
    if isinstance(plan := getattr(node, "plan", None), Plan) and output == 0:
        parallel = (plan.block.second or plan.block.first).parallel
        return Workspace.from_handle(parallel.group).group if parallel is not None and parallel.column else True
    if (spec := getattr(node, "dtensor_spec", None)) is not None:  # a DTensor's local part
        dims = [dim for dim, placement in enumerate(spec.placements) if placement.is_shard(len(spec.shape) - 1)]
        return spec.mesh.get_group(dims[0]) if len(dims) == 1 else not dims
    if node.name().startswith(_PRODUCTS):
        weight = node.next_functions[-1][0]
        while weight is not None and weight.name().startswith(("TBackward", *_KEEPING)):
            weight = weight.next_functions[0][0]
        held = getattr(weight, "variable", None)
        return next((each.tp_group for each in embeddings if each.weight is held), None) or True
    return False
