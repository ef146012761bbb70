"""Stops an optimizer, before it changes anything, from stepping with gradients that are not whole.

It finds the gradients that sync_gradients has not seen, and tells by their values if they were summed in another way.
Other ranks need not take the step, so it uses no collective for that: two ranks leave sketches in the store, and one
that finds no answer goes on.
"""

import gc
import json
import math
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from distfp8._torch import class_name, is_flattened, local, patch_clipping, patch_unscale, stage_class, step_hooks_of
from distfp8.distributed.gradients import groups
from distfp8.distributed.gradients.averaging import check_mean
from distfp8.distributed.gradients.parameters import (
    Held,
    Wrappers,
    any_ddp_skipped,
    hold,
    means_of,
    note_ddp,
    note_parameter,
)
from distfp8.distributed.gradients.sync import share_overflow
from distfp8.distributed.together import arrive
from distfp8.module import weight_gradients
from distfp8.module.base import Layer
from distfp8.module.spread import spread_modules, spread_over
from distfp8.quantization.slots import capturing
from distfp8.tensor_parallel.ledger import Ranks, gradient_of, known_entry, main_grad_of
from userbuffers._torch import default_store
from userbuffers.workspace import Workspace

_NOISE = 1e-2
_PATIENCE = {False: 30.0, True: 5.0}  # seconds, by whether the group is only presumed to hold copies
_TRIALS = 8  # gradients of zeros show nothing

_exchanges = Counter[str]()
# By optimizer or clipped model, and then by whether DDP was under `no_sync`: how often it has been checked.
_checked: "weakref.WeakKeyDictionary[Any, Counter[bool]]" = weakref.WeakKeyDictionary()
_data_parallel: list[Workspace] = []
_expert_copies: list[Workspace] = []

_fed: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # those seen to get main_grad's values in `grad`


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


def declare_data_parallel(group: dist.ProcessGroup, expert_copies: dist.ProcessGroup) -> None:
    """The ranks that init_distributed has left over. They usually hold replicas, but may be a pipeline's stages."""
    _data_parallel[:] = [Workspace.of(group)] if group.size() > 1 else []
    _expert_copies[:] = [Workspace.of(expert_copies)] if expert_copies.size() > 1 else []


def _gradient(parameter: Tensor) -> Tensor | None:
    gradient = gradient_of(parameter)
    return None if gradient is None or gradient.layout != torch.strided else gradient


def is_unsynced(parameter: Tensor) -> bool:
    return parameter.requires_grad and ((entry := known_entry(parameter)) is None or not entry.synced)


def owners_of(parameters: Iterable[Tensor]) -> dict[int, tuple[Any, str]]:
    """For those that belong to our linear layers or to spread modules, the layer and the name."""
    wanted = set(map(id, parameters))
    layers = [*weight_gradients.layers, *spread_modules] if wanted else []
    return {id(p): (layer, name) for layer in layers for name, p in layer._parameters.items() if id(p) in wanted}


def _in_pipeline() -> bool:
    stage = stage_class()
    return stage is not None and any(stage in type(each).__mro__ for each in gc.get_objects())


def _check_means(suspects: list[Held]) -> None:
    """Experts that have an optimizer to themselves go by all the wrappers of the process."""
    if experts := [held for held in suspects if held.spread is not None and _gradient(held.parameter) is not None]:
        means = means_of(suspects) if any(held.spread is None for held in suspects) else Wrappers().trained
        for held in experts:
            check_mean(held.name, held.mean, means)


def _is_copied(held: Held, ranks: Ranks, tensor_parallel: bool) -> bool:
    if tensor_parallel and held.sharded:
        return False
    if held.spread is None:
        return True
    known = [*getattr(known_entry(held.parameter), "replicas", ()), *(each.ranks for each in _expert_copies)]
    return (tensor_parallel or ranks in known) and not groups.overlap(held.spread.ranks, ranks)


def _check_unsynced(subject: Any, suspects: list[Held], over: dict[Ranks, bool], presumed: Iterable[Ranks]) -> None:
    """`over` says of each group whether it is tensor parallel."""
    _check_means(suspects)
    if any(held.spread is not None for held in suspects):
        presumed = [*presumed, *(each.ranks for each in _expert_copies if not each.ended())]
    conclusive = True
    for ranks, tensor_parallel in sorted(over.items()) + sorted(dict.fromkeys({*presumed} - {*over}, False).items()):
        copies = [
            held
            for held in suspects
            if _is_copied(held, ranks, tensor_parallel)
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
        title = f"{class_name(layer)}.{name}" if name else f"a parameter of shape {list(parameter.shape)}"
        suspects.append(held := hold(title, parameter, layer, wrappers))
        for workspace in (*(layer._workspaces() if isinstance(layer, Layer) else ()), *filter(None, [held.spread])):
            over[workspace.ranks] |= workspace is getattr(layer, "_tp", None)
        for ranks, tensor_parallel in getattr(known_entry(parameter), "replicas", {}).items():
            over[ranks] |= tensor_parallel
    presumes = owners and len(unsynced) == sum(each.requires_grad for each in parameters)
    presumed = [each.ranks for each in _data_parallel if presumes and not each.ended()]
    _check_unsynced(optimizer, suspects, over, presumed)


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _check_bypassed(optimizer: Optimizer, parameters: list[nn.Parameter]) -> None:
    """Other optimizers than torch's and ours may well read main_grad."""
    held, unread = set(map(id, parameters)), list[Tensor]()
    known = type(optimizer).__module__.startswith(("torch.", "transformers.", "distfp8."))
    reads_grad = known and not getattr(optimizer, "use_decoupled_grad", False)
    for layer in list(weight_gradients.bypassing):
        weights = [weight for weight in weight_gradients.trained_weights(layer) if id(weight) in held]
        if weights and weight_gradients.is_owing(layer):
            raise RuntimeError(
                f"A {class_name(layer)} with delay_wgrad_compute=True has not computed its weight's gradient yet. "
                "Call its backward_dw() once for each backward, before the optimizer's step."
            )
        unread += weights if layer.fuse_wgrad_accumulation and reads_grad else ()
    if optimizer in _fed or capturing() or step_hooks_of(optimizer):
        return
    written = [weight for weight in unread if (buffer := main_grad_of(weight)) is not None and buffer.any()]
    if any(weight.grad is None or not weight.grad.any() for weight in written):  # DDP leaves zeros there
        raise RuntimeError(
            f"With fuse_wgrad_accumulation=True a weight's gradient is in main_grad, and {type(optimizer).__name__} "
            "reads only grad, so the weight would never move. Build the layers without that argument, or set "
            "weight.grad = weight.main_grad.to(weight.dtype) before the step."
        )
    if written:
        _fed.add(optimizer)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With a closure, the gradients come only once that has run."""
    if torch.compiler.is_compiling() or not (weight_gradients.bypassing or dist.is_initialized()):
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        _check_step(optimizer)
        return None

    def checked(*given: Any, **named: Any) -> Any:
        loss = closure(*given, **named)
        _check_step(optimizer)
        return loss

    return (args, kwargs | {"closure": checked}) if "closure" in kwargs else ((args[0], checked, *args[2:]), kwargs)


def _check_step(optimizer: Optimizer) -> None:
    parameters = _parameters(optimizer)
    if weight_gradients.bypassing:
        _check_bypassed(optimizer, parameters)
    # The optimizer's own hooks run later, and may reduce.
    if not step_hooks_of(optimizer):
        check_before_step(optimizer, parameters)
    for entry in filter(None, map(known_entry, parameters)):
        entry.stepped = entry.synced


def _unscale(original: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Tensor parallelism alone, or experts under FSDP2, may need no sync_gradients, which would share an overflow."""
    parameters = _parameters(optimizer) if dist.is_initialized() else []
    owners = owners_of(filter(is_unsynced, parameters)).values()
    kinds = {getattr(layer, "_tp", None) for layer, _ in owners}, {spread_over(*each) for each in owners}
    for workspace in (each for kind in kinds for each in sorted(filter(None, kind), key=lambda each: each.ranks)):
        workspace.agree("a GradScaler's check for overflow")
        share_overflow((None if each.grad is None else local(each.grad) for each in parameters), [workspace])
    return original(scaler, optimizer, *args, **kwargs)


def _clip(original: Callable[..., None], parameters: list[Tensor], max_norm: float, *args: Any) -> None:
    """torch's clipping sees only this rank's part of a split parameter, so each rank would find another norm."""
    if dist.is_initialized() and not torch.compiler.is_compiling() and max_norm < math.inf:
        trained = [each for each in parameters if each.grad is not None]
        split = [
            f"{class_name(layer)}.{name}"
            for layer, name in owners_of(trained).values()
            if name in getattr(layer, "sharded_parameters", ()) or spread_over(layer, name) is not None
        ]
        if 0 < len(split) < len(trained):
            raise RuntimeError(
                f"torch's clip_grad_norm_ sees only this rank's part of {min(split)}, so each rank would clip by "
                "another norm, and their copies of other parameters would drift apart. Call "
                "distfp8.clip_grad_norm_(model, max_norm, mesh)."
            )
    original(parameters, max_norm, *args)


register_optimizer_step_pre_hook(_before_step)
nn.modules.module.register_module_module_registration_hook(note_ddp)
nn.modules.module.register_module_parameter_registration_hook(note_parameter)
patch_unscale(_unscale)
patch_clipping(_clip)
