"""The copies of a parameter. Those of replicas are made equal, once, as DDP does when it is built. Those of pipeline
stages are a weight that an embedding on one shares with the head on another.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8._torch import local, unsaved_buffers
from distfp8.distributed.gradients import groups
from distfp8.distributed.gradients.parameters import Held, groups_of, is_split_over, named_modules
from distfp8.distributed.together import from_each_rank
from distfp8.module.base import Layer
from distfp8.quantization.agreement import device_of, state
from distfp8.quantization.slots import capturing
from distfp8.settings import notice
from userbuffers.workspace import Workspace

_equal: "weakref.WeakKeyDictionary[nn.Module, set[Any]]" = weakref.WeakKeyDictionary()  # (group, parameter's id)


def _buffers(model: nn.Module, tensor_parallel: bool) -> Iterator[tuple[str, Tensor]]:
    """Those that are saved. Of tensor-parallel ranks' buffers, only our own layers' are known to be copies."""
    for prefix, module in named_modules(model):
        if not tensor_parallel or (isinstance(module, Layer) and not module.sharded_parameters):
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in unsaved_buffers(module):
                    yield prefix + name, buffer


def _described(named: list[tuple[str, Tensor]]) -> list[str]:
    return [f"{name} of {tensor.dtype} {list(local(tensor).shape)}" for name, tensor in named]


def _take_first_ranks(model: nn.Module, copies: list[Held], workspace: Workspace, tp: bool, call: str) -> list[str]:
    """Returns the names of the tensors that differed."""
    named = [*((held.name, held.parameter) for held in copies), *_buffers(model, tp)]
    named = [each for each in named if not (each[1].is_meta or is_split_over(each[1], workspace.ranks))]
    named = [each for each in named if each[1].layout == torch.strided]
    if not groups.same_lists(workspace, call, _described(named)):  # a rank may have frozen modules of its own
        named = [each for each in named if each[1].requires_grad]
        groups.compare(workspace, call, _described(named))
    spreads = groups.spreads_over([local(tensor) for _, tensor in named], workspace)
    unequal = [each for each, spread in zip(named, spreads) if spread > 0]
    for _, tensor in unequal:
        values = local(tensor).detach().to(device_of(workspace), copy=True).contiguous()
        dist.broadcast(values.view(-1).view(torch.uint8), group=workspace.group, group_src=0)
        local(tensor).copy_(values)
    return [name for name, tensor in unequal if isinstance(tensor, nn.Parameter)]


def _copies(parameters: list[Held], workspaces: dict[str, Workspace]) -> dict[Workspace, list[Held]]:
    found = {
        workspace: [held for held in parameters if name != "tp" or not held.sharded]
        for name, workspace in workspaces.items()
    }
    known = {frozenset(workspace.ranks) for workspace in found}
    layouts = {(held.managed, getattr(held.parameter, "placements", ())): held.parameter for held in parameters}
    for group in dict.fromkeys(group for each in layouts.values() for group in groups_of(each, replicated=True)):
        if group.size() > 1 and frozenset((workspace := Workspace.of(group)).ranks) not in known:  # as under HSDP
            found[workspace] = [held for held in parameters if group in groups_of(held.parameter, replicated=True)]
    return found


@torch.no_grad()
def equalise(model: nn.Module, parameters: list[Held], workspaces: dict[str, Workspace], call: str) -> bool:
    """Collective. Waits for the GPU only if there are new parameters. Returns whether any of them differed."""
    unequal: list[str] = []
    for workspace, copies in _copies(parameters, workspaces).items():
        keys = [(_equal.setdefault(held.module, set()), (workspace.ranks, id(held.parameter))) for held in copies]
        if state(workspace, call, groups.SAME_MODEL, any(key not in seen for seen, key in keys)) and not capturing():
            unequal += _take_first_ranks(model, copies, workspace, workspace is workspaces.get("tp"), call)
            for seen, key in keys:
                seen.add(key)
    if unequal:
        names = list(dict.fromkeys(unequal))
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        notice(
            f"the ranks began with different values of {names[0]}{others}, and all take the first rank's. "
            "If you split such a parameter yourself, set its tensor_model_parallel = True."
        )
    return bool(unequal)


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


def _tied_copies(model: nn.Module, parameters: list[Held]) -> tuple[list[str], Any]:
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
        names, summary = _tied_copies(model, parameters)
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
