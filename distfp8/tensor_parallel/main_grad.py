"""Weight gradients that bypass autograd. With `fuse_wgrad_accumulation` the GEMM adds to a buffer of the trainer's, as
Megatron-style trainers expect. With `delay_wgrad_compute` it waits in a queue."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from distfp8.tensor_parallel.ledger import Use, entry_of, in_weight_pass, main_grad_of, use_of
from distfp8.tensor_parallel.wgrad_queue import WgradQueue


def _checked(weight: Any) -> Tensor:
    buffer = main_grad_of(weight)
    if not isinstance(buffer, Tensor):
        raise RuntimeError(
            "fuse_wgrad_accumulation=True needs a `main_grad` on each weight before the backward, such as "
            "weight.main_grad = torch.zeros_like(weight, dtype=torch.float32). FSDP2 keeps the gradients itself, so "
            "under fully_shard build the layer without that argument."
        )
    if buffer.shape != weight.shape or buffer.device != weight.device or not buffer.is_floating_point():
        raise ValueError(
            f"main_grad is {buffer.dtype} {list(buffer.shape)} on {buffer.device}, but must be floating point and, "
            f"like its weight, {list(weight.shape)} on {weight.device}."
        )
    return buffer


def _opened(weight: Any) -> bool:
    """Call once, before each write. Returns whether the write is to replace what is there."""
    return entry_of(weight).open_main_grad() or bool(getattr(weight, "overwrite_main_grad", False))


class Bypass(NamedTuple):
    """Buffers and flags are looked up in the backward, since a trainer may make them late."""

    weights: list[Any]  # the parameters that make up the weight, in the order of its rows
    fused: bool
    queue: WgradQueue | None
    returns_zeros: bool = False  # to a caller of autograd.grad that takes no None

    def as_asked(self) -> "Bypass | None":
        """For the running backward, which may be one of autograd.grad. None if it wants no gradient of the weight."""
        use = max((use_of(get_gradient_edge(each).node) for each in self.weights if each.requires_grad), default=0)
        if use != Use.RETURNS:
            return None if use == Use.NONE else self
        if self.queue is not None:
            self.queue.ahead += 1
        return Bypass(self.weights, self.fused, None, in_weight_pass())

    def through(self, compute: Callable[[Any], Tensor]) -> Tensor | None:
        return self.finish(compute(self.target()))

    def _in_place(self) -> Tensor | None:
        buffer = _checked(self.weights[0]) if len(self.weights) == 1 else None
        return buffer if buffer is not None and buffer.is_contiguous() and buffer.data_ptr() % 16 == 0 else None

    def _empty(self, dtype: torch.dtype) -> Tensor:
        first = self.weights[0]
        return first.new_empty((sum(weight.shape[0] for weight in self.weights), *first.shape[1:]), dtype=dtype)

    def target(self) -> tuple[Tensor | None, Tensor | None]:
        """The GEMM's output, unless that is a new tensor, and its addend."""
        if not self.fused:
            return None, None
        if (buffer := self._in_place()) is not None:
            return buffer, None if _opened(self.weights[0]) else buffer
        return self._empty(torch.promote_types(self.weights[0].dtype, torch.float32)), None

    def finish(self, written: Tensor) -> Tensor | None:
        """What autograd gets. If it is fused, nothing, unless the trainer's hooks need a gradient to fire."""
        if not self.fused:
            return written
        if self._in_place() is None:
            for weight, part in zip(self.weights, written.split([weight.shape[0] for weight in self.weights])):
                if weight.requires_grad:
                    (_checked(weight).copy_ if _opened(weight) else _checked(weight).add_)(part)
        hooked = [weight for weight in self.weights if hasattr(weight, "grad_added_to_main_grad")]
        for weight in hooked:
            weight.grad_added_to_main_grad = True
        if not (hooked or self.returns_zeros):
            return None
        dummy = self._empty(self.weights[0].dtype)
        zeros = self.returns_zeros or any(getattr(weight, "zero_out_wgrad", False) for weight in hooked)
        return dummy.zero_() if zeros else dummy
