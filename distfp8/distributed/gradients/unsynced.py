"""Finds the gradients that sync_gradients has not seen, and tells by their values if they were summed in another way.

It is asked from inside an optimizer's step, which other ranks need not take. So it uses no collective: two ranks leave
sketches in the store, and one that finds no answer goes on.
"""

import gc
import json
import math
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from distfp8._torch import is_flattened, local, stage_class
from distfp8.distributed.gradients import groups
from distfp8.distributed.gradients.parameters import Held, hold
from distfp8.distributed.gradients.wrappers import Wrappers, any_ddp_skipped
from distfp8.distributed.together import arrive
from distfp8.module import weight_gradients
from distfp8.quantization.slots import capturing
from distfp8.tensor_parallel.ledger import Ranks, gradient_of, known_entry
from userbuffers._torch import default_store
from userbuffers.workspace import Workspace

_NOISE = 1e-2
_PATIENCE = {False: 30.0, True: 5.0}  # seconds, by whether the group is only presumed to hold copies
_TRIALS = 8  # gradients of zeros show nothing

_exchanges = Counter[str]()
# By optimizer or clipped model, and then by whether DDP was under `no_sync`: how often it has been checked.
_checked: "weakref.WeakKeyDictionary[Any, Counter[bool]]" = weakref.WeakKeyDictionary()
_data_parallel: list[Workspace] = []


def _exchange(subject: str, ranks: Ranks, own: Tensor, seconds: float) -> Tensor | None:
    """The first rank hears from the second, and the others from the first."""
    store, rank = default_store(), dist.get_rank()
    subject = f"distfp8/gradients/{zlib.crc32(repr((ranks, subject)).encode()):08x}"
    ours, theirs = (f"{subject}/{_exchanges[subject]}/{each}" for each in (rank, ranks[rank == ranks[0]]))
    if rank in ranks[:2]:
        store.set(ours, json.dumps(own.tolist()))
    if not arrive(lambda: store.check([theirs]), seconds):
        store.delete_key(ours)
        return None
    _exchanges[subject] += 1
    return torch.tensor(json.loads(store.get(theirs)), dtype=own.dtype, device=own.device)


def _check_copies(copies: list[Held], ranks: Ranks, presumed: bool) -> bool:
    """Raise if the ranks have equal weights with unequal gradients. Returns False if the gradients show nothing.

    The ranks of a `presumed` group are taken to hold copies only if all the weights are equal.
    """
    subject = repr([(copy.parameter.dtype, copy.parameter.shape) for copy in copies])
    tensors = [local(copy.parameter) for copy in copies], [_gradient(copy.parameter) for copy in copies]
    own = torch.stack([groups.sketches(each, torch.device("cpu")) for each in tensors])
    if (theirs := _exchange(subject, ranks, own, _PATIENCE[presumed])) is None:
        return True
    equal = (own[0] == theirs[0]).all(1).tolist()
    if presumed and not all(equal):
        return True
    spreads = groups.spreads(own[1], theirs[1])
    for copy, same_weight, spread in zip(copies, equal, spreads):
        if same_weight and spread > _NOISE:
            raise RuntimeError(
                f"Ranks {list(ranks)} hold copies of {copy.name}, but their gradients differ, so the copies would "
                "drift apart. Call distfp8.sync_gradients(model, mesh) after the last backward, before clipping and "
                "the optimizer's step. If some ranks are to train apart, give it a mesh without their dimension."
            )
    return not all(map(math.isnan, spreads))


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
            held
            for held in suspects
            if not (tensor_parallel and held.sharded)
            and (not held.managed.issuperset(ranks) or _missed_by_ddp(held))
            and not is_flattened(held.parameter)
        ]
        if copies and (ranks in over or not _in_pipeline()):
            conclusive &= _check_copies(copies, ranks, ranks not in over)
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
        _check_unsynced(model, suspects, groups.replica_groups(workspaces), ())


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
