"""Checks on what the functions and the layers are given."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from distfp8._torch import class_name, jagged_like
from distfp8.kernels.activation import NAMES, clamped_swiglu

_CLAMPED = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}


def described(given: object) -> str:
    if isinstance(given, Tensor):
        return f"{given.dtype} {list(given.shape)}"
    return "None" if given is None else f"a {type(given).__name__}"


def distinct(*tensors: Any) -> list[Any]:
    """The compiler refuses an autograd Function that is given one tensor twice."""
    repeated = [t is not None and any([t is other for other in tensors[:i]]) for i, t in enumerate(tensors)]
    return [t.view_as(t) if again else t for t, again in zip(tensors, repeated)]


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise ValueError(f"{name}={value} must be at least 0 and below 1.")


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name}={size!r} must be an integer above 0.")


def check_eps(name: str, eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"{name}={eps} must be at least 0.")


def activation_index(activation: str, parameters: dict[str, Any] | None) -> int:
    check_choice("activation", activation, (*NAMES, "clamped_swiglu"))
    if activation in NAMES:
        if parameters:
            raise ValueError(f"activation={activation!r} takes no activation_params={parameters!r}. Leave them out.")
        return NAMES[activation]
    values = _CLAMPED | dict(parameters or {})
    numbers = all(isinstance(value, int | float) and not math.isnan(value) for value in values.values())
    if len(values) > len(_CLAMPED) or not numbers or values["limit"] <= 0:
        raise ValueError(f"activation_params={parameters!r} must be numbers for {list(_CLAMPED)}, with limit above 0.")
    return clamped_swiglu(*map(float, values.values()))


def _name(layer: object) -> str:
    return layer if isinstance(layer, str) else class_name(layer)


def compute_dtype(layer: object, inp: Tensor, weight: Tensor, features: int | None) -> torch.dtype:
    """torch.autocast's dtype where that is on, and otherwise the one that input and parameters share."""
    if features is not None and (inp.dim() == 0 or inp.shape[-1] != features):
        raise ValueError(
            f"{_name(layer)} takes {features} features on this rank, but its input has shape {list(inp.shape)}."
        )
    if inp.device != weight.device:
        remedy = "Call its reset_parameters(), or load it with assign=True" if weight.is_meta else "Move one of them"
        raise ValueError(f"{_name(layer)} is on {weight.device}, but its input is on {inp.device}. {remedy}.")
    kind = "cuda" if inp.is_cuda else inp.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and inp.is_floating_point():
        return torch.get_autocast_dtype(kind)
    if inp.dtype != weight.dtype and not (weight.dtype == torch.float8_e4m3fn and inp.is_floating_point()):
        raise TypeError(
            f"{_name(layer)} has {weight.dtype} parameters, but its input is {inp.dtype}. "
            "Cast one of them, or use torch.autocast."
        )
    return inp.dtype


def over_jagged(layer: nn.Module, inp: Any, function: Callable[[Tensor], Tensor] | None) -> Tensor:
    """`function` of a nested tensor's tokens, nested alike. None stands for a call that needs a plain tensor."""
    if function is None or inp.layout != torch.jagged or inp.lengths() is not None:
        raise ValueError(
            f"{_name(layer)} cannot take this nested tensor. A linear without tensor parallelism takes one "
            "with layout=torch.jagged and no holes. Otherwise pass the tokens as one plain tensor."
        ) from None
    return jagged_like(function(inp.values()), inp)
