"""Weight gradients that bypass autograd. With `fuse_wgrad_accumulation` the GEMM adds to a buffer of the trainer's, as
Megatron-style trainers expect. With `delay_wgrad_compute` it waits in a queue."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from distfp8._torch import foreach_add_, foreach_copy_
from distfp8.tensor_parallel.ledger import Use, entry_of, in_weight_pass, main_grad_of, use_of
from distfp8.tensor_parallel.wgrad_queue import WgradQueue
from userbuffers.buffer import dense_strides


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


def _follows(buffer: Tensor, last: Tensor) -> bool:
    return buffer.data_ptr() == last.data_ptr() + last.nbytes and buffer.dtype == last.dtype and buffer.is_contiguous()


class Bypass(NamedTuple):
    """Buffers and flags are looked up in the backward, since a trainer may make them late."""

    weights: list[Any]  # the parameters that make up the weight, in the order of its rows
    fused: bool
    queue: WgradQueue | None
    returns_zeros: bool = False  # to a caller of autograd.grad that takes no None

    def as_asked(self) -> "Bypass | None":
        """For the running backward, which may be one of autograd.grad. None if it wants no gradient of the weight."""
        uses = (use_of(get_gradient_edge(each).node) for each in self.weights if each.requires_grad)
        use = next(filter(None, uses), Use.NONE)  # one backward does not both accumulate and return
        if use != Use.RETURNS:
            return None if use == Use.NONE else self
        if self.queue is not None:
            self.queue.ahead += 1
        return Bypass(self.weights, self.fused, None, in_weight_pass())

    def through(self, compute: Callable[[Any], Tensor]) -> Tensor | None:
        return self.finish(compute(self.target()))

    def _in_place(self) -> Tensor | None:
        """The buffers as one tensor, if each follows the one before in the same memory."""
        if not self.weights[0].requires_grad:
            return None
        first = last = _checked(self.weights[0])
        if not first.is_contiguous() or first.data_ptr() % 16:
            return None
        if len(self.weights) == 1:
            return first
        for weight in self.weights[1:]:
            if not weight.requires_grad or not _follows(buffer := _checked(weight), last):
                return None
            last = buffer
        storage = first.untyped_storage()
        shared = last.data_ptr() + last.nbytes <= storage.data_ptr() + storage.nbytes()
        return first.as_strided(self._shape(), dense_strides(self._shape())) if shared else None

    def _shape(self) -> tuple[int, ...]:
        return sum([weight.shape[0] for weight in self.weights]), *self.weights[0].shape[1:]

    def _empty(self, dtype: torch.dtype) -> Tensor:
        return self.weights[0].new_empty(self._shape(), dtype=dtype)

    def target(self) -> tuple[Tensor | None, Tensor | None]:
        """The GEMM's output, unless that is a new tensor, and its addend."""
        if not self.fused:
            return None, None
        if (buffer := self._in_place()) is not None:
            if len(replaced := [each for each in self.weights if _opened(each)]) == len(self.weights):
                return buffer, None
            for weight in replaced:
                _checked(weight).zero_()
            return buffer, buffer
        return self._empty(torch.promote_types(self.weights[0].dtype, torch.float32)), None

    def _distribute(self, written: Tensor) -> None:
        added: list[tuple[Tensor, Tensor]] = []
        replaced: list[tuple[Tensor, Tensor]] = []
        for weight, part in zip(self.weights, written.split([weight.shape[0] for weight in self.weights])):
            if weight.requires_grad:
                (replaced if _opened(weight) else added).append((_checked(weight), part))
        for write, pairs in ((foreach_copy_, replaced), (foreach_add_, added)):
            if pairs:
                write([buffer for buffer, _ in pairs], [part for _, part in pairs])

    def finish(self, written: Tensor) -> Tensor | None:
        """What autograd gets. If it is fused, nothing, unless the trainer's hooks need a gradient to fire."""
        if not self.fused:
            return written
        if self._in_place() is None:
            self._distribute(written)
        hooked = [weight for weight in self.weights if hasattr(weight, "grad_added_to_main_grad")]
        for weight in hooked:
            weight.grad_added_to_main_grad = True
        if not (hooked or self.returns_zeros):
            return None
        dummy = self._empty(self.weights[0].dtype)
        zeros = self.returns_zeros or any(getattr(weight, "zero_out_wgrad", False) for weight in hooked)
        return dummy.zero_() if zeros else dummy
