"""What is known of each parameter's gradient: over which ranks it is a sum, and whether more has arrived since.

A sum cannot take one rank's further gradient and then be summed again. So just before more arrives, one rank of each
group keeps the sum and the others clear theirs. The ranks' parts then add up to the whole again, whatever was done to
the gradient in between.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8._torch import WEIGHT_PASS, contents_id, current_node, ensure_hook, local, will_execute
from distfp8.quantization.recompute import in_pipeline_call

Ranks = tuple[int, ...]


class Mean(NamedTuple):
    """What DDP or FSDP2 makes of a gradient: the sum over `ranks`, over `divisor`."""

    ranks: frozenset[int]
    divisor: float


class Use:
    """What the running backward does with a tensor's gradient."""

    NONE, ACCUMULATES, RETURNS = range(3)


def use_of(node: Any) -> int:
    try:
        return Use.ACCUMULATES if will_execute(node) else Use.NONE
    except RuntimeError:  # the engine's answer for a leaf among the inputs of autograd.grad
        return Use.RETURNS


def in_weight_pass() -> bool:
    """Whether a zero-bubble schedule is asking for the weights' gradients, which it then adds to `grad` itself."""
    return in_pipeline_call(WEIGHT_PASS)


def main_grad_of(weight: Any) -> Tensor | None:
    return weight.get_main_grad() if hasattr(weight, "get_main_grad") else getattr(weight, "main_grad", None)


class Entry:
    """One parameter's. The parameter's hook keeps it alive, and it holds the parameter weakly, through `find`."""

    def __init__(self, find: Callable[[], Any]) -> None:
        self.find = find
        self.summed: dict[Ranks, bool] = {}  # by group, whether this rank is the one to keep the sum
        self.synced = False  # nothing has arrived since sync_gradients
        self.stepped = False  # an optimizer has used it since then
        self.replicas: dict[Ranks, bool] = {}  # the groups of the meshes it has met, and which are tensor parallel
        self.mean: Mean | None = None  # of a wrapper that it is outside of, but shares a loss with
        self.partial: bool | None = None  # whether tensor-parallel ranks were seen to have only parts of it
        self.trials = 0  # of finding that out
        self.restarts = False  # the next write to main_grad replaces it
        self._layer: Callable[[], Any] | None = None  # whose GEMM writes to main_grad
        self._clears = False
        self._watched: dict[int, int] = {}

    @property
    def fused(self) -> bool:
        """Whether the gradient's place is `main_grad`."""
        layer = None if self._layer is None else self._layer()
        return layer is not None and layer.fuse_wgrad_accumulation

    def fuse(self, layer: Any) -> None:
        if self._layer is None:
            self.find().register_post_accumulate_grad_hook(self._after_autograd)
        self._layer = weakref.ref(layer)

    def gradient(self) -> Tensor | None:
        """This rank's memory of it."""
        parameter = self.find()
        buffer = main_grad_of(parameter) if self.fused else None
        gradient = buffer if buffer is not None or parameter is None else parameter.grad
        return None if gradient is None else local(gradient)

    def reopen(self) -> None:
        """Call before anything is added to the gradient."""
        if self.summed:
            if not all(self.summed.values()) and (gradient := self.gradient()) is not None:
                gradient.detach().zero_()
            self.summed = {}
        self.synced = self.stepped = False

    def open_main_grad(self) -> bool:
        """As `reopen`, for a write to main_grad. Returns whether that is to replace what is there."""
        restarts, self.restarts = self.restarts, False
        if restarts:
            self.summed = {}
        self.reopen()
        return restarts

    def watch(self, leaf: Tensor) -> None:
        """Autograd's gradients for the parameter arrive at `leaf`, which is another tensor under FSDP2."""
        if self._watched.get(id(leaf)) != contents_id(leaf):
            ensure_hook(leaf, self._before_autograd)
            self._watched[id(leaf)] = contents_id(leaf)

    @torch.utils.hooks.unserializable_hook
    def _before_autograd(self, arriving: Tensor | None) -> None:
        if arriving is None or (use_of(current_node()) == Use.RETURNS and not in_weight_pass()):
            return
        if self.fused:
            self._divert(arriving)
        else:
            self.reopen()

    def _divert(self, arriving: Tensor) -> None:
        """Another use of a fused weight, such as a tied embedding's. A trainer that has hooks adds that itself."""
        weight = self.find()
        if (buffer := main_grad_of(weight)) is None or hasattr(weight, "grad_added_to_main_grad"):
            return self.reopen()
        if self.open_main_grad():
            buffer.zero_()
        self._clears = weight.grad is None
        if weight.grad is not buffer:
            buffer.add_(arriving.detach())

    def _after_autograd(self, weight: Tensor) -> None:
        if self._clears:
            weight.grad, self._clears = None, False


_entries: "weakref.WeakValueDictionary[int, Entry]" = weakref.WeakValueDictionary()


def known_entry(parameter: Tensor) -> Entry | None:
    entry = _entries.get(id(parameter))
    return entry if entry is not None and entry.find() is parameter else None


def gradient_of(parameter: Tensor) -> Tensor | None:
    """This rank's memory of it, whether or not the parameter has an entry."""
    if (entry := known_entry(parameter)) is not None:
        return entry.gradient()
    return None if parameter.grad is None else local(parameter.grad)


def entry_of(parameter: Tensor, find: Callable[[], Any] | None = None) -> Entry:
    """Of a tensor that requires a gradient. A DTensor needs `find`, since a weak reference would stop `Module.to`."""
    if (entry := known_entry(parameter)) is None:
        entry = _entries[id(parameter)] = Entry(find or weakref.ref(parameter))
    entry.watch(parameter)
    return entry
