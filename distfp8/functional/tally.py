"""What a router keeps between its forwards and the trainer: its experts' load, its balancing loss, and that loss's
gradient.

A loss that left a layer sideways would have no graph under a reentrant checkpoint or in a CUDA graph, and would keep
one alive otherwise. So only its value leaves. The backward of the trainer's loss puts the gradient here before it
reaches any layer, and a node on the routing weights hands that to whichever graph the layer has by then.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from distfp8.kernels.library import operation
from distfp8.quantization import recompute
from distfp8.quantization.slots import capturing
from distfp8.quantization.weight import stamp_of

_PATIENCE = 8  # optimizer steps. Another model's may come between two updates of this one's bias

_tallies: "weakref.WeakValueDictionary[int, Tally]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Tally:
    """Its memory is no buffer of the router's: DistributedDataParallel would overwrite that with the first rank's."""

    def __init__(self, experts: int) -> None:
        self.experts, number = experts, next(_numbers)
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")
        _tallies[number] = self
        self.has_gradient = self.keeps_gradient = False  # since the latest forward; for all that are to come
        self._memory: Tensor | None = None
        self._steps, self._stamp = 0, list[Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a router has not run."""
        return Tally, (self.experts,)

    def prepare(self, device: torch.device) -> Tensor:
        """Its address is fixed, for CUDA graphs. FP64 counts exactly."""
        if self._memory is None or self._memory.device != device:
            if capturing():
                raise RuntimeError("A Router that balances must run one training forward before it is captured.")
            with torch.inference_mode(False):
                fresh = torch.zeros(self.experts + 2, dtype=torch.float64, device=device)
                self._memory = fresh if self._memory is None else fresh.copy_(self._memory)
                self.load, self.loss, self.gradient = self._memory[:-2], self._memory[-2], self._memory[-1]
        return self._memory

    def start(self, device: torch.device) -> None:
        """If no forward has. The weight's `device` may not be the one that computes."""
        if self._memory is None:
            self.prepare(torch.device("cpu") if device.type == "meta" else device)

    def before_forward(self, counts: bool) -> None:
        self.has_gradient = False
        if counts and (stamp := stamp_of(())) != self._stamp:
            self._steps, self._stamp = self._steps + 1, stamp
        if counts and self._steps > _PATIENCE:
            raise RuntimeError(
                f"A Router's expert_bias has not been updated in {_PATIENCE} steps of an optimizer. Call "
                "distfp8.update_expert_bias(model, mesh) after each, or pass expert_bias_rate=0 to keep it as it is."
            )

    def before_backward(self) -> None:
        if not (self.has_gradient or self.keeps_gradient):
            raise RuntimeError(
                "A Router has a balancing loss, which is no part of the loss of this backward. Call loss = "
                "distfp8.add_balancing_loss(loss, model) after each forward, or in a pipeline "
                "distfp8.set_balancing_loss_scale(stage, scale) once."
            )

    def restart_load(self) -> None:
        self.load.zero_()
        self._steps, self._stamp = 0, []

    @contextmanager
    def rehearsing(self, device: torch.device) -> Iterator[None]:
        """Inside, a backward needs no loss, and nothing leaves a trace."""
        values, fields = self.prepare(device).clone(), dict(vars(self))
        self.keeps_gradient = True
        try:
            yield
        finally:
            vars(self).update(fields)
            self.prepare(device).copy_(values)


@operation(lambda weights, *_: weights.new_empty(weights.shape))
def _note_balance(weights: Tensor, handle: Tensor, loss: Tensor | None, load: Tensor | None) -> Tensor:
    """The weights pass through, or the compiler would drop it."""
    if not (recompute.in_backward() or recompute.in_shape_inference()):
        tally = _tallies[int(handle)]
        tally.prepare(weights.device)
        tally.before_forward(load is not None)
        if loss is not None:
            tally.loss.add_(loss)
        if load is not None:
            tally.load.add_(load)
    return weights.clone(memory_format=torch.contiguous_format)


@operation(lambda grad, _: grad.new_empty(()))
def _balancing_gradient(grad: Tensor, handle: Tensor) -> Tensor:
    """It takes `grad`, or the compiler could move it into the forward."""
    if recompute.in_shape_inference():
        return grad.new_zeros(())
    tally = _tallies[int(handle)]
    tally.before_backward()
    return tally.gradient.to(grad.dtype, copy=True)


class _Noted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, handle: Tensor, loss: Tensor | None, load: Tensor | None) -> Tensor:
        ctx.handle = None if loss is None else handle
        if not torch.compiler.is_compiling():
            ctx.tally = _tallies[int(handle)]  # the backward may outlive the router
        return _note_balance(weights, handle, loss, load)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None if ctx.handle is None else _balancing_gradient(grad, ctx.handle), None


def noted(weights: Tensor, tally: Tally, loss: Tensor | None, load: Tensor | None) -> Tensor:
    """`weights`, whose backward is also that of `loss`. The loss and the load are added up, but not in a recompute."""
    return _Noted.apply(weights, tally.handle, loss, load)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, tallies: Sequence[Tally], weight: float | Tensor) -> Tensor:
        ctx.tallies, ctx.weight = tallies, weight
        total = torch.stack([each.loss.to(loss.device) for each in tallies]).sum() * weight
        for each in tallies:
            each.loss.zero_()
        return (loss + total).to(loss.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        gradient = grad.detach().double() * ctx.weight
        for each in ctx.tallies:
            each.gradient.copy_(gradient.view(()))
            each.has_gradient = True
        return grad, None, None


def joined(loss: Tensor, tallies: Sequence[Tally], weight: float | Tensor) -> Tensor:
    """`loss`, plus `weight` times the losses that have been added up, which start again from 0."""
    return _Joined.apply(loss, tallies, weight)
