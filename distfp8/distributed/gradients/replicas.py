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
from distfp8.distributed.gradients.copies import grid_of
from distfp8.distributed.gradients.parameters import Held, groups_of, is_split_over, named_modules
from distfp8.distributed.together import from_each_rank
from distfp8.module.base import Layer
from distfp8.module.spread import spread_over
from distfp8.quantization.agreement import device_of, merged, state
from distfp8.quantization.slots import capturing
from distfp8.settings import notice
from userbuffers.workspace import Workspace

_equal: "weakref.WeakKeyDictionary[nn.Module, set[Any]]" = weakref.WeakKeyDictionary()  # (group, parameter's id)


def _buffers(model: nn.Module, workspace: Workspace, workspaces: dict[str, Workspace]) -> Iterator[tuple[str, Tensor]]:
    """Those that are saved. Of tensor-parallel ranks' buffers, only our own layers' are known to be copies."""
    for prefix, module in named_modules(model):
        if workspace is not workspaces.get("tp") or (isinstance(module, Layer) and not module.sharded_parameters):
            for name, buffer in module._buffers.items():
                spread = spread_over(module, name)
                copied = spread is None or workspace in grid_of(spread, workspaces).values()
                if buffer is not None and copied and name not in unsaved_buffers(module):
                    yield prefix + name, buffer


def _described(named: list[tuple[str, Tensor]]) -> list[str]:
    return [f"{name} of {tensor.dtype} {list(local(tensor).shape)}" for name, tensor in named]


def _take_first_ranks(named: list[tuple[str, Tensor]], workspace: Workspace, call: str) -> list[str]:
    """Returns the names of the tensors that differed."""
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


def _holders(held: Held, workspaces: dict[str, Workspace]) -> list[Workspace]:
    """The groups whose ranks have copies of it."""
    grid = grid_of(held.spread, workspaces)
    known = {frozenset(workspace.ranks) for workspace in grid.values()}
    own = (Workspace.of(group) for group in groups_of(held.parameter, replicated=True) if group.size() > 1)
    others = [workspace for workspace in own if frozenset(workspace.ranks) not in known]  # as under HSDP
    return [workspace for name, workspace in grid.items() if name != "tp" or not held.sharded] + others


def _copies(parameters: list[Held], workspaces: dict[str, Workspace]) -> dict[Workspace, list[Held]]:
    found: dict[Workspace, list[Held]] = {workspace: [] for workspace in workspaces.values()}
    holders: dict[Any, list[Workspace]] = {}
    for held in parameters:
        layout = held.managed, getattr(held.parameter, "placements", ()), held.sharded, held.spread
        if layout not in holders:
            holders[layout] = _holders(held, workspaces)
        for workspace in holders[layout]:
            found.setdefault(workspace, []).append(held)
    return found


@torch.no_grad()
def equalise(model: nn.Module, parameters: list[Held], workspaces: dict[str, Workspace], call: str) -> bool:
    """Collective. Waits for the GPU only if there are new parameters. Returns whether any of them differed."""
    unequal: list[str] = []
    for workspace, copies in _copies(parameters, workspaces).items():
        keys = [(_equal.setdefault(held.module, set()), (workspace.ranks, id(held.parameter))) for held in copies]
        if state(workspace, call, groups.SAME_MODEL, any(key not in seen for seen, key in keys)) and not capturing():
            named = [*((held.name, held.parameter) for held in copies), *_buffers(model, workspace, workspaces)]
            unequal += _take_first_ranks(named, workspace, call)
            for seen, key in keys:
                seen.add(key)
    if unequal:
        names = list(dict.fromkeys(unequal))
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        notice(
            f"the ranks began with different values of {names[0]}{others}, and all take the first rank's. "
            "If you split such a parameter yourself, set its tensor_model_parallel = True."
        )
    spread = any(held.spread is not None for held in parameters)  # only some experts' copies may have differed
    return any(merged([bool(unequal)], workspaces.values() if spread else ()))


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
