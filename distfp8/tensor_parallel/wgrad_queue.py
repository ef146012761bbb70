"""`delay_wgrad_compute`: a backward leaves the weight's GEMM for later, when a pipeline would otherwise be idle."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import _torch


class _Waiting(NamedTuple):
    compute: Callable[[], Tensor | None]
    weights: list[Tensor]
    versions: list[tuple[Tensor, int]]  # of the GEMM's operands, which outside FP8 are the caller's own tensors


class WgradQueue:
    """One linear's weight gradients, in the order of their backwards."""

    def __init__(self) -> None:
        self._waiting: deque[_Waiting] = deque()
        self.ahead = 0  # of those that were needed, and so computed, before their call of backward_dw

    def __len__(self) -> int:
        return len(self._waiting)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a layer owes nothing."""
        return WgradQueue, ()

    def put(self, compute: Callable[[], Tensor | None], weights: list[Tensor], operands: Iterable[Any]) -> None:
        versions = [(each, _torch.version_of(each)) for each in operands if each is not None]
        self._waiting.append(_Waiting(compute, weights, versions))

    def run_oldest(self, weights: list[Tensor]) -> None:
        """Autograd adds the result to the `weights`, which make up the rows, so that their hooks fire."""
        compute, used, versions = self._waiting.popleft()
        if any(then is not now for then, now in zip(used, weights)):
            raise RuntimeError(
                "backward_dw() found other weights in the layer than its forward used, as under FSDP2, "
                "functional_call or a parametrization. Build it with delay_wgrad_compute=False."
            )
        if any(_torch.version_of(operand) != version for operand, version in versions):
            raise RuntimeError(
                "A layer's input, or the gradient of its output, was changed in place between backward() and "
                "backward_dw(). Leave both alone until then, or pass copies."
            )
        with torch.no_grad(), _torch.autocast_disabled():
            gradient = compute()
        if gradient is not None:
            parts = zip(weights, gradient.split([len(weight) for weight in weights]))
            torch.autograd.backward(*zip(*((weight, part) for weight, part in parts if weight.requires_grad)))
