"""A weight that an embedding on one pipeline stage shares with the head on another."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from distfp8._torch import local
from distfp8.distributed.gradients import groups
from distfp8.distributed.gradients.parameters import Held, named_modules
from distfp8.distributed.together import from_each_rank
from userbuffers.workspace import Workspace


class Tie(NamedTuple):
    names: list[str]  # of this rank's copies: a rank may have several stages
    first_holder: int
    shape: torch.Size
    dtype: torch.dtype


_ties: "weakref.WeakKeyDictionary[nn.Module, dict[Workspace, Tie | None]]" = weakref.WeakKeyDictionary()


def _tied_by_config(model: nn.Module) -> Iterator[str]:
    """Of a transformers model, from which a stage may have removed either end."""
    for prefix, module in named_modules(model):
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False):
            for pair in (getattr(module, "all_tied_weights_keys", None) or {}).items():
                yield from (prefix + name for name in pair if name.endswith("weight"))


def _copies(model: nn.Module, parameters: list[Held]) -> tuple[list[str], Any]:
    """Their names, and what shows whether another rank's are equal."""
    tied, found = set(_tied_by_config(model)), dict[str, Any]()
    for held in parameters:
        if held.parameter.requires_grad and (held.shared or held.name in tied):
            weight = local(held.parameter)
            found[held.name] = weight.shape, weight.dtype, repr(groups.sketches([weight], weight.device).tolist())
    first = next(iter(found.values()), None)
    return [name for name, summary in found.items() if summary == first], first


def tie_of(model: nn.Module, parameters: list[Held], stages: Workspace, call: str) -> Tie | None:
    """Collective. None unless the weight has several copies."""
    known = _ties.setdefault(next((held.module for held in parameters), model), {})  # a list of chunks may be new
    if stages.agree(call, groups.SAME_MODEL, stages not in known):
        names, summary = _copies(model, parameters)
        everyones = from_each_rank((len(names), summary), stages.group)
        held = {rank: each for rank, (count, each) in enumerate(everyones) if count}
        if len(set(held.values())) > 1:
            raise ValueError(
                f"Pipeline stages {list(held)} share a tied embedding, but hold different values of it. Seed the "
                "stages alike before building the model, or load it, or else build it untied."
            )
        several = sum(count for count, _ in everyones) > 1
        known[stages] = Tie(names, min(held), *held[min(held)][:2]) if several else None
    return known[stages]
