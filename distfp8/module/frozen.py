"""Refuses to let an optimizer step over weights that exist only in FP8, if its user expects them to move.

Transformer Engine trains such weights, and ours are frozen. But a script for LoRA may also hand its optimizer all of a
model's parameters, so the two must be told apart.
"""

import functools
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distfp8._torch import disable_dynamo
from distfp8.kernels.matrix import E4M3

_layers: WeakSet[Any] = WeakSet()
_passed: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # with how many parameter groups


def watch(layer: Any) -> None:
    """For a layer with weights in FP8."""
    _layers.add(layer)
    _hook_optimizers()


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _has_adapter(weights: Iterable[Tensor], trained: Iterable[Tensor]) -> bool:
    """Whether two of the trained matrices are low-rank factors of the shape of one of the weights."""
    shapes = [tuple(each.shape) for each in trained if each.dim() == 2]
    factors = [(min(shape), max(shape)) for shape in shapes]  # (rank, features)
    return any(
        rank < min(rows, columns) and (rank, rows) in factors and factors.count((rank, columns)) > (rows == columns)
        for rows, columns in {tuple(each.shape) for each in weights}
        for rank in {rank for rank, _ in factors}
    )


@disable_dynamo
def _check(optimizer: Optimizer, *_: Any) -> None:
    if _passed.get(optimizer) == len(optimizer.param_groups):
        return
    given = {each for group in optimizer.param_groups for each in group["params"]}
    weights = {each for each in given if each.dtype == E4M3}
    layers = [layer for layer in _layers if not weights.isdisjoint(layer.parameters(recurse=False))]
    if layers:
        trained = [each for each in given - weights if each.requires_grad]
        in_training = any(each.requires_grad for layer in layers for each in layer.parameters(recurse=False))
        frozen_on_purpose = len(trained) < len(given - weights) and not in_training
        if not frozen_on_purpose and not _has_adapter(weights, trained):
            raise ValueError(
                f"{type(optimizer).__name__} was given {len(weights)} weights that were built under "
                "quantized_model_init or fp8_model_init. They exist only in FP8 and are frozen, so they would never "
                "change. To train them, build the model outside that context: autocast still runs it in FP8. To keep "
                "them frozen, give the optimizer only the parameters whose requires_grad is True."
            )
    _passed[optimizer] = len(optimizer.param_groups)
