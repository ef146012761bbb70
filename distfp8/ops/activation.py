"""The MLP's activations and their derivatives. A gated one is f(first half of a row) * second half."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


class _Curve(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # (gradient, x)


def _quick_gelu(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)


def _quick_gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return aten.silu_backward(grad.to(wide), 1.702 * x.to(wide)).to(x.dtype)


_GELU = _Curve(
    lambda x: functional.gelu(x, approximate="tanh"), lambda g, x: aten.gelu_backward(g, x, approximate="tanh")
)
_QUICK_GELU = _Curve(_quick_gelu, _quick_gelu_backward)
_RELU = _Curve(lambda x: torch.relu(x), lambda g, x: g * (x > 0))
_SQUARED_RELU = _Curve(lambda x: torch.relu(x).square(), lambda g, x: 2 * g * torch.relu(x))
_SILU = _Curve(lambda x: functional.silu(x), lambda g, x: aten.silu_backward(g, x))
_SIGMOID = _Curve(lambda x: torch.sigmoid(x), lambda g, x: g * torch.sigmoid(x) * torch.sigmoid(-x))

PLAIN = {"gelu": _GELU, "qgelu": _QUICK_GELU, "relu": _RELU, "srelu": _SQUARED_RELU, "silu": _SILU}
GATED = {
    "geglu": _GELU,
    "qgeglu": _QUICK_GELU,
    "reglu": _RELU,
    "sreglu": _SQUARED_RELU,
    "swiglu": _SILU,
    "glu": _SIGMOID,
}


def activate(x: Tensor, name: str) -> Tensor:
    if name in PLAIN:
        return PLAIN[name].forward(x)
    gate, up = x.chunk(2, dim=1)
    return GATED[name].forward(gate) * up


def activate_backward(grad: Tensor, x: Tensor, name: str) -> Tensor:
    if name in PLAIN:
        return PLAIN[name].backward(grad, x)
    gate, up = x.chunk(2, dim=1)
    return torch.cat([GATED[name].backward(grad * up, gate), grad * GATED[name].forward(gate)], dim=1)
