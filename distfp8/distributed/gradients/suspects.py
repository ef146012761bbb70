"""Which gradients may have missed their sum, and over which ranks. `unsynced` then compares their values."""

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from distfp8._torch import is_flattened, stage_class
from distfp8.distributed.gradients.groups import replica_groups
from distfp8.distributed.gradients.parameters import Held, hold
from distfp8.distributed.gradients.unsynced import Copy, check_copies
from distfp8.distributed.gradients.wrappers import Wrappers, any_ddp_skipped
from distfp8.module import weight_gradients
from distfp8.quantization.slots import capturing
from distfp8.tensor_parallel.ledger import Ranks, gradient_of, known_entry
from userbuffers.workspace import Workspace

_TRIALS = 8  # gradients of zeros show nothing

# By optimizer or clipped model, and then by whether DDP was under `no_sync`: how often it has been checked.
_checked: "weakref.WeakKeyDictionary[Any, Counter[bool]]" = weakref.WeakKeyDictionary()
_data_parallel: list[Workspace] = []


def declare_data_parallel(group: dist.ProcessGroup) -> None:
    """The ranks that init_distributed has left over. They usually hold replicas, but may be a pipeline's stages."""
    _data_parallel[:] = [Workspace.of(group)] if group.size() > 1 else []


def _gradient(parameter: Tensor) -> Tensor | None:
    gradient = gradient_of(parameter)
    return None if gradient is None or gradient.layout != torch.strided else gradient


def is_unsynced(parameter: Tensor) -> bool:
    return parameter.requires_grad and ((entry := known_entry(parameter)) is None or not entry.synced)


def owners_of(parameters: Iterable[Tensor]) -> dict[int, tuple[Any, str]]:
    """For those that belong to our linear layers, the layer and the name."""
    wanted = set(map(id, parameters))
    layers = list(weight_gradients.layers) if wanted else []
    return {id(p): (layer, name) for layer in layers for name, p in layer._parameters.items() if id(p) in wanted}


def _in_pipeline() -> bool:
    stage = stage_class()
    return stage is not None and any(stage in type(each).__mro__ for each in gc.get_objects())


def _check_unsynced(subject: Any, suspects: list[Held], over: dict[Ranks, bool], presumed: Iterable[Ranks]) -> None:
    """`over` says of each group whether it is tensor parallel."""
    conclusive = True
    for ranks, tensor_parallel in sorted((dict.fromkeys(presumed, False) | over).items()):
        copies = [
            Copy(held.name, held.parameter, _gradient(held.parameter))
            for held in suspects
            if not (tensor_parallel and held.sharded)
            and (not held.managed.issuperset(ranks) or _missed_by_ddp(held))
            and not is_flattened(held.parameter)
        ]
        if copies and (ranks in over or not _in_pipeline()):
            conclusive &= check_copies(copies, ranks, ranks not in over)
    _checked[subject][any_ddp_skipped()] += _TRIALS if conclusive else 1


def _missed_by_ddp(held: Held) -> bool:
    if held.wrapper is None or held.record is not None:
        return False
    return held.wrapper.skipped() or ((entry := known_entry(held.parameter)) is not None and entry.fused)


def _needs_check(subject: Any, parameters: Iterable[Tensor]) -> bool:
    if not dist.is_initialized() or _checked.setdefault(subject, Counter())[any_ddp_skipped()] >= _TRIALS:
        return False
    return not capturing() and any(is_unsynced(each) and _gradient(each) is not None for each in parameters)


def check_before_clipping(model: nn.Module, parameters: list[Held], workspaces: dict[str, Workspace]) -> None:
    if _needs_check(model, (held.parameter for held in parameters)):
        suspects = [held for held in parameters if is_unsynced(held.parameter)]
        _check_unsynced(model, suspects, replica_groups(workspaces), ())


def check_before_step(optimizer: Optimizer, parameters: list[nn.Parameter]) -> None:
    """The groups are those of our layers among the parameters, and those that an earlier call was given."""
    if not _needs_check(optimizer, parameters):
        return
    unsynced = list(filter(is_unsynced, parameters))
    owners, wrappers, over, suspects = owners_of(unsynced), Wrappers(), defaultdict[Ranks, bool](bool), []
    for parameter in unsynced:
        layer, name = owners.get(id(parameter), (nn.Module(), ""))
        title = f"{type(layer).__name__}.{name}" if name else f"a parameter of shape {list(parameter.shape)}"
        suspects.append(hold(title, parameter, layer, wrappers))
        for workspace in layer._workspaces() if name else ():
            over[workspace.ranks] |= workspace is layer._tp
        for ranks, tensor_parallel in getattr(known_entry(parameter), "replicas", {}).items():
            over[ranks] |= tensor_parallel
    presumes = owners and len(unsynced) == sum(each.requires_grad for each in parameters)
    presumed = [each.ranks for each in _data_parallel if presumes and not each.ended()]
    _check_unsynced(optimizer, suspects, over, presumed)
