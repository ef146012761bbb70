"""Stops an optimizer, before it changes anything, from stepping with gradients that are not whole."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from distfp8._torch import local, patch_unscale, step_hooks_of
from distfp8.distributed.gradients.parameters import note_parameter
from distfp8.distributed.gradients.sync import share_overflow
from distfp8.distributed.gradients.unsynced import check_before_step, is_unsynced, owners_of
from distfp8.distributed.gradients.wrappers import note_ddp
from distfp8.module import weight_gradients
from distfp8.quantization.slots import capturing
from distfp8.tensor_parallel.ledger import known_entry, main_grad_of

_fed: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # those seen to get main_grad's values in `grad`


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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
    """Tensor parallelism alone may need no sync_gradients, which would share an overflow."""
    parameters = _parameters(optimizer) if dist.is_initialized() else []
    spaces = {layer._tp for layer, _ in owners_of(filter(is_unsynced, parameters)).values()} - {None}
    for workspace in sorted(spaces, key=lambda each: each.ranks):
        workspace.agree("a GradScaler's check for overflow")
        share_overflow((None if each.grad is None else local(each.grad) for each in parameters), [workspace])
    return original(scaler, optimizer, *args, **kwargs)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    nn.modules.module.register_module_module_registration_hook(note_ddp)
    nn.modules.module.register_module_parameter_registration_hook(note_parameter)
    patch_unscale(_unscale)
