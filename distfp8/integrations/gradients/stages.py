"""A weight that an embedding on one pipeline stage shares with the head on another."""

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from distfp8.integrations.gradients import groups
from distfp8.integrations.gradients.parameters import Held
from distfp8.tensor_parallel.ledger import local
from userbuffers.workspace import Workspace


class Tie(NamedTuple):
    holders: list[int]  # ranks of the stages' group
    shape: torch.Size
    dtype: torch.dtype


_ties: "weakref.WeakKeyDictionary[nn.Module, dict[Workspace, Tie | None]]" = weakref.WeakKeyDictionary()


def _tied_by_config(module: Any) -> list[Any]:
    """Of a transformers model, from which a stage may have removed either end."""
    if not hasattr(module, "get_output_embeddings") or not getattr(module.config, "tie_word_embeddings", False):
        return []
    return [getattr(end, "weight", None) for end in (module.get_input_embeddings(), module.get_output_embeddings())]


def shared_weight(model: nn.Module, parameters: list[Held]) -> Held | None:
    ends = {id(weight) for module in model.modules() for weight in _tied_by_config(module)}
    shared = (each for each in parameters if id(each.parameter) in ends or hasattr(each.parameter, "shared_embedding"))
    return next((held for held in shared if held.parameter.requires_grad), None)


def tie_of(model: nn.Module, shared: Held | None, stages: Workspace, call: str) -> Tie | None:
    """Collective. None unless several stages hold the weight."""
    known = _ties.setdefault(model, {})
    if stages.agree(call, groups.SAME_MODEL, stages not in known):
        weight = None if shared is None else local(shared.parameter)
        own = (
            None if weight is None else (weight.shape, weight.dtype, groups.sketches([weight], weight.device).tolist())
        )
        dist.all_gather_object(everyones := [own] * stages.size, own, stages.group)
        held = {rank: each for rank, each in enumerate(everyones) if each is not None}
        if len({repr(each) for each in held.values()}) > 1:
            raise ValueError(
                f"Pipeline stages {list(held)} share a tied embedding, but hold different values of it. Seed the "
                "stages alike before building the model, or load it, or else build it untied."
            )
        known[stages] = Tie(list(held), *held[min(held)][:2]) if len(held) > 1 else None
    return known[stages]
