"""Making the copies of a parameter equal, once, as DDP does when it is built."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8._torch import local, unsaved_buffers
from distfp8.distributed.gradients import groups
from distfp8.distributed.gradients.parameters import Held, groups_of, is_split_over, named_modules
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
