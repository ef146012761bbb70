"""Stops an optimizer, before it changes anything, from stepping with gradients that are not whole."""

import functools
import gc
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from distfp8.distributed.gradients.groups import replica_groups
from distfp8.distributed.gradients.overflow import share_overflow
from distfp8.distributed.gradients.parameters import Held, hold, note_parameter
from distfp8.distributed.gradients.unsynced import Copy, check_copies
from distfp8.distributed.gradients.wrappers import Wrappers, any_ddp_skipped, note_ddp
from distfp8.module import weight_gradients
from distfp8.quantization.slots import capturing
from distfp8.tensor_parallel.ledger import Ranks, gradient_of, known_entry, local, main_grad_of
from userbuffers.workspace import Workspace

_TRIALS = 8  # gradients of zeros show nothing

# By optimizer or clipped model, and then by whether DDP was under `no_sync`: how often it has been checked.
_checked: "weakref.WeakKeyDictionary[Any, Counter[bool]]" = weakref.WeakKeyDictionary()
_fed: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # those seen to get main_grad's values in `grad`
_data_parallel: list[Workspace] = []


def declare_data_parallel(group: dist.ProcessGroup) -> None:
    """The ranks that init_distributed has left over. They usually hold replicas, but may be a pipeline's stages."""
    _data_parallel[:] = [Workspace.of(group)] if group.size() > 1 else []


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradient(parameter: Tensor) -> Tensor | None:
    gradient = gradient_of(parameter)
    return None if gradient is None or gradient.layout != torch.strided else gradient


def _is_synced(parameter: Tensor) -> bool:
    return (entry := known_entry(parameter)) is not None and entry.synced


def _owners(parameters: Iterable[Tensor]) -> dict[int, tuple[Any, str]]:
    """For those that belong to our linear layers, the layer and the name."""
    wanted, layers = set(map(id, parameters)), list(weight_gradients.layers)
    return {id(p): (layer, name) for layer in layers for name, p in layer._parameters.items() if id(p) in wanted}


def _check_bypassed(optimizer: Optimizer, parameters: list[nn.Parameter]) -> None:
    """Other optimizers than torch's may well read main_grad."""
    held, unread = set(map(id, parameters)), list[Tensor]()
    reads_grad = type(optimizer).__module__.startswith(("torch.", "transformers."))
    for layer in list(weight_gradients.bypassing):
        weights = [weight for weight in weight_gradients.trained_weights(layer) if id(weight) in held]
        if weights and weight_gradients.is_owing(layer):
            raise RuntimeError(
                f"A {type(layer).__name__} with delay_wgrad_compute=True has not computed its weight's gradient yet. "
                "Call its backward_dw() once for each backward, before the optimizer's step."
            )
        unread += weights if layer.fuse_wgrad_accumulation and reads_grad else ()
    if optimizer in _fed or capturing() or optimizer._optimizer_step_pre_hooks:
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


def _in_pipeline() -> bool:
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    return stages is not None and any(stages._PipelineStageBase in type(each).__mro__ for each in gc.get_objects())


def _check_unsynced(subject: Any, suspects: list[Held], over: dict[Ranks, bool], presumed: Iterable[Ranks]) -> None:
    """`over` says of each group whether it is tensor parallel."""
    conclusive = True
    for ranks, tensor_parallel in sorted((dict.fromkeys(presumed, False) | over).items()):
        copies = [
            Copy(held.name, held.parameter, _gradient(held.parameter))
            for held in suspects
            if not (tensor_parallel and held.sharded)
            and (not held.managed.issuperset(ranks) or _missed_by_ddp(held))
            and not hasattr(held.parameter, "_fsdp_flattened")
        ]
        if copies and (ranks in over or not _in_pipeline()):
            conclusive &= check_copies(copies, ranks, ranks not in over)
    _checked[subject][any_ddp_skipped()] += _TRIALS if conclusive else 1


def _missed_by_ddp(held: Held) -> bool:
    if held.wrapper is None or held.record is not None:
        return False
    return held.wrapper.skipped() or ((entry := known_entry(held.parameter)) is not None and entry.fused)


def _needs_check(subject: Any, parameters: Iterable[Tensor]) -> bool:
    if (
        not dist.is_initialized()
        or _checked.setdefault(subject, Counter())[any_ddp_skipped()] >= _TRIALS
        or capturing()
    ):
        return False
    return any(not _is_synced(parameter) and _gradient(parameter) is not None for parameter in parameters)


def check_before_clipping(model: nn.Module, parameters: list[Held], workspaces: dict[str, Workspace]) -> None:
    if _needs_check(model, (held.parameter for held in parameters)):
        suspects = [held for held in parameters if held.parameter.requires_grad and not _is_synced(held.parameter)]
        _check_unsynced(model, suspects, replica_groups(workspaces), ())


def _check_replicas(optimizer: Optimizer, parameters: list[nn.Parameter]) -> None:
    """The groups are those of our layers among the parameters, and those that an earlier call was given."""
    unsynced = [each for each in parameters if each.requires_grad and not _is_synced(each)]
    owners, wrappers, over, suspects = _owners(unsynced), Wrappers(), defaultdict[Ranks, bool](bool), []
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
    if not optimizer._optimizer_step_pre_hooks and _needs_check(optimizer, parameters):
        _check_replicas(optimizer, parameters)
    for entry in filter(None, map(known_entry, parameters)):
        entry.stepped = entry.synced


def _extend_scaler(unscale: Any) -> Any:
    """Tensor parallelism alone may need no sync_gradients, which would share an overflow. GradScaler has no hook."""

    @functools.wraps(unscale)
    def _unscale_grads_(self: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        parameters = _parameters(optimizer) if dist.is_initialized() else []
        unsynced = [each for each in parameters if each.requires_grad and not _is_synced(each)]
        spaces = {layer._tp for layer, _ in (_owners(unsynced) if unsynced else {}).values()} - {None}
        for workspace in sorted(spaces, key=lambda each: each.ranks):
            workspace.agree("a GradScaler's check for overflow")
            share_overflow((None if each.grad is None else local(each.grad) for each in parameters), [workspace])
        return unscale(self, optimizer, *args, **kwargs)

    return _unscale_grads_


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    nn.modules.module.register_module_module_registration_hook(note_ddp)
    nn.modules.module.register_module_parameter_registration_hook(note_parameter)
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = _extend_scaler(scaler._unscale_grads_)
