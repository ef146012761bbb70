"""The MLP's activations and their derivatives. A gated one is f(first half of a row) * second half.

The kernels know those of `NAMES`. Clamped SwiGLU takes parameters, and runs in PyTorch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distfp8.kernels import native
from userbuffers import plan

aten = torch.ops.aten


class _Curve(NamedTuple):
    plain_name: str | None
    gated_name: str
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # (gradient, x)
    up: Callable[[Tensor], Tensor] = lambda x: x  # what becomes of the second half
    up_backward: Callable[[Tensor, Tensor], Tensor] = lambda g, x: g
    clamp: tuple[float, float, float] = (0.0, 0.0, 0.0)  # its limit, alpha and offset


_CURVES = [
    _Curve(
        "gelu",
        "geglu",
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda g, x: aten.gelu_backward(g, x, approximate="tanh"),
    ),
    _Curve("qgelu", "qgeglu", lambda x: x * torch.sigmoid(1.702 * x), lambda g, x: aten.silu_backward(g, 1.702 * x)),
    _Curve("relu", "reglu", torch.relu, lambda g, x: g * (x > 0)),
    _Curve("srelu", "sreglu", lambda x: torch.relu(x).square(), lambda g, x: 2 * g * torch.relu(x)),
    _Curve("silu", "swiglu", functional.silu, aten.silu_backward),
    _Curve(None, "glu", torch.sigmoid, lambda g, x: g * torch.sigmoid(x) * torch.sigmoid(-x)),
]
# Operations know an activation by its index: twice its curve's, plus one if it is gated.
NAMES = {
    name: 2 * i + gated for i, curve in enumerate(_CURVES) for gated, name in enumerate(curve[:2]) if name is not None
}
_IN_KERNELS = 2 * len(_CURVES)


@functools.cache
def clamped_swiglu(limit: float, alpha: float, offset: float) -> int:
    """The index, in this process, of gate * sigmoid(alpha * gate) * (up + offset), with both clamped first."""

    def clamped(x: Tensor, lowest: float | None = None) -> Tensor:
        return x.clamp(lowest, limit).add_(x * 0)  # an Inf stays visible, as NaN

    def forward(x: Tensor) -> Tensor:
        gate = clamped(x)
        return gate * torch.sigmoid(alpha * gate)

    def backward(g: Tensor, x: Tensor) -> Tensor:
        return aten.silu_backward(g, alpha * clamped(x)) * (x <= limit)

    up = (lambda x: clamped(x, -limit) + offset, lambda g, x: g * (x.abs() <= limit))
    _CURVES.append(_Curve(None, "clamped_swiglu", forward, backward, *up, (limit, alpha, offset)))
    return 2 * len(_CURVES) - 1


def in_kernels(activation: int) -> bool:
    return activation < _IN_KERNELS


def clamp_of(activation: int) -> tuple[float, float, float]:
    return _CURVES[activation // 2].clamp


def is_gated(activation: int) -> bool:
    return activation % 2 == 1


def _high_precision(x: Tensor) -> Tensor:
    return x.contiguous().to(torch.promote_types(x.dtype, torch.float32))


def activate_reference(x: Tensor, activation: int) -> Tensor:
    """Not rounded to x's dtype."""
    curve, x = _CURVES[activation // 2], _high_precision(x)
    if not is_gated(activation):
        return curve.forward(x)
    gate, up = x.chunk(2, dim=1)
    return curve.forward(gate) * curve.up(up)


def activate_backward_reference(grad: Tensor, x: Tensor, activation: int) -> Tensor:
    """Not rounded to x's dtype."""
    curve, grad, x = _CURVES[activation // 2], _high_precision(grad), _high_precision(x)
    if not is_gated(activation):
        return curve.backward(grad, x)
    gate, up = x.chunk(2, dim=1)
    halves = curve.backward(grad * curve.up(up), gate), curve.up_backward(grad * curve.forward(gate), up)
    return torch.cat(halves, dim=1)


def of_one_dtype(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """As the kernels read them."""
    if grad.dtype != x.dtype:
        grad, x = grad.float(), x.float()
    return native.with_dense_rows(grad), native.with_dense_rows(x)


def empty_activation(x: Tensor, activation: int) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // (1 + is_gated(activation)))


def activate(x: Tensor, activation: int) -> Tensor:
    if not (native.runs_kernels(x) and in_kernels(activation)):
        reference = activate_reference, x.dtype, x, activation
        return plan.produce(lambda: empty_activation(x, activation), _rounded, *reference)
    x, out = native.with_dense_rows(x), empty_activation(x, activation)
    native.kernels.activate(x, activation, out.data_ptr(), native.stream(x))
    return out


def activate_backward(grad: Tensor, x: Tensor, activation: int) -> Tensor:
    if not (native.runs_kernels(x) and in_kernels(activation)):
        reference = activate_backward_reference, x.dtype, grad, x, activation
        return plan.produce(lambda: x.new_empty(x.shape), _rounded, *reference)
    grad, read = of_one_dtype(grad, x)
    out = read.new_empty(x.shape)
    native.kernels.activate_backward(read, grad, activation, out.data_ptr(), native.stream(x))
    return out.to(x.dtype)


def _rounded(reference: Callable[..., Tensor], dtype: torch.dtype, *arguments: object) -> Tensor:
    return reference(*arguments).to(dtype)
