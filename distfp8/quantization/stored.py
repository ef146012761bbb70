"""`quantized_model_init`: frozen weights that exist only in FP8, and their way into and out of state dicts.

Transformer Engine trains such weights, so an optimizer may not step over ours if its user expects them to move. But a
script for LoRA may also hand its optimizer all of a model's parameters, so the two must be told apart.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distfp8._torch import disable_dynamo
from distfp8.kernels.matrix import BLOCK, E4M3, blocks_in, dequantized
from distfp8.kernels.quantize import quantize
from distfp8.kernels.quantizer import Quantizer
from distfp8.quantization.slots import WEIGHT
from distfp8.quantization.specs import checked_recipe, quantizers_of
from distfp8.recipe import Recipe

_layers: WeakSet[Any] = WeakSet()
_passed: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # with how many parameter groups


class Storage(NamedTuple):
    quantizer: Quantizer
    keeps_initial_values: bool

    def empty_scales(self, rows: int, columns: int, device: torch.device) -> Tensor:
        height = self.quantizer.block_height
        return torch.ones(
            (blocks_in(columns), blocks_in(rows, height)) if height else (), dtype=torch.float32, device=device
        )

    def quantized(self, whole: Tensor) -> tuple[Tensor, Tensor]:
        rowwise: Any = quantize(whole.detach(), self.quantizer).rowwise
        return rowwise.data[:, : whole.shape[1]], rowwise.scale_inv


_stack: list[Storage | None] = [None]


def active_storage() -> Storage | None:
    return _stack[-1]


@contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Layers built inside hold their GEMMs' weights in FP8 alone, frozen. Gradients still pass through them.

    The weights are scaled in blocks if `recipe` is, and otherwise as a whole. With `preserve_high_precision_init_val`
    each has `get_high_precision_init_val()`, a copy on the CPU, and `clear_high_precision_init_val()`.
    """
    if isinstance(enabled, Recipe):
        raise ValueError("quantized_model_init's first argument is `enabled`. Pass the recipe as recipe=...")
    quantizer = quantizers_of(checked_recipe(recipe))[WEIGHT]
    _stack.append(Storage(quantizer, preserve_high_precision_init_val) if enabled else None)
    try:
        yield
    finally:
        _stack.pop()


fp8_model_init = quantized_model_init


class InitialValue:
    def __init__(self, weight: Tensor, value: Tensor) -> None:
        self.value: Tensor | None = value.to("cpu", copy=True)
        vars(weight).update(get_high_precision_init_val=self.get, clear_high_precision_init_val=self.clear)

    def get(self) -> Tensor | None:
        return self.value

    def clear(self) -> None:
        self.value = None


def keeping_dtype(convert: Any, tensor: Tensor) -> Tensor:
    """Applies one of `Module.to`'s conversions, which leave integers in their dtype."""
    bits = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)
    converted = convert(bits)
    return converted.view(tensor.dtype) if converted.dtype == bits.dtype else tensor.to(converted.device)


def checked_scale_shape(key: str, scales: Tensor | None, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    if scales is None or dtype != E4M3:
        found = f"the weight is {dtype} and {key} is {'missing' if scales is None else 'present'}"
        raise ValueError(f"An FP8 weight is {E4M3} and comes with its scales, but {found}.")
    shapes = [[], [blocks_in(columns), rows], [blocks_in(columns), blocks_in(rows, BLOCK)]]
    if list(scales.shape) not in shapes:
        raise ValueError(f"{key} has shape {list(scales.shape)}, but must have one of {shapes}.")
    return scales


def _checked_scales(key: str, scales: Tensor | None, weight: Tensor) -> Tensor:
    scales = checked_scale_shape(key, scales, weight.dtype, *weight.shape)
    if not scales.is_meta and not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"{key} must be finite and above 0.")
    return scales.float()


def adapt(state: dict[str, Tensor], keys: list[str], scale_key: str, storage: Storage | None, own: Any) -> None:
    """Rewrites one projection's weights in `state` into the form that a layer holds. `own` is its scales if it has
    a `storage`, and otherwise a weight.
    """
    parts = [state[key] for key in keys if key in state]
    in_fp8 = scale_key in state or any(part.element_size() == 1 for part in parts)
    if not parts or not (in_fp8 or storage is not None):
        return
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"FP8 weights that share their scales load together, but {', '.join(missing)} is missing.")
    if any(part.dim() != 2 or part.shape[1] != parts[0].shape[1] for part in parts):
        return  # torch reports the shapes
    whole = torch.cat(parts) if len(parts) > 1 else parts[0]
    if in_fp8:
        scales = _checked_scales(scale_key, state.get(scale_key), whole)
        if storage is not None and scales.shape == own.shape:
            return
        whole = dequantized(whole, scales.to(whole.device))
        del state[scale_key]
    if storage is not None:
        whole, state[scale_key] = storage.quantized(whole)
    else:
        whole = whole.to(own.dtype)  # `assign=True` would keep FP32
    state.update((key, part.contiguous()) for key, part in zip(keys, whole.split([len(part) for part in parts])))


def watch_frozen(layer: Any) -> None:
    """For a layer with weights in FP8."""
    _layers.add(layer)
    _hook_optimizers()


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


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
def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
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
