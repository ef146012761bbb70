"""Keeps the weight gradients that bypass `grad`, in `main_grad` or in a `WgradQueue`, in step with all the others."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from distfp8._torch import foreach_copy_, patch_stages, running_ddp, stage_class
from distfp8.quantization.recompute import in_backward
from distfp8.tensor_parallel.ledger import Entry, Use, entry_of, known_entry, main_grad_of, use_of

layers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # every ProjectionLayer, for hooks that are given only parameters
bypassing: "weakref.WeakSet[Any]" = weakref.WeakSet()  # those that have run with one of the two options


def trained_weights(layer: Any, block: Any = None) -> list[nn.Parameter]:
    return [weight for each in block or layer._projections for weight in layer._weights(each) if weight.requires_grad]


def fusing_layers(model: nn.Module) -> list[Any]:
    modules = (each for each in model.modules() if hasattr(each, "_projections"))
    return [each for each in modules if each.fuse_wgrad_accumulation]


def fused_weights(model: nn.Module) -> list[nn.Parameter]:
    """The trained weights of the layers that have `fuse_wgrad_accumulation`, each once."""
    return list(dict.fromkeys(weight for layer in fusing_layers(model) for weight in trained_weights(layer)))


def fused_entries(layer: Any, block: Any = None) -> list[Entry]:
    """A sharded weight has none: its layer's backward says why."""
    weights = trained_weights(layer, block)
    entries = [entry_of(each) for each in weights if each.is_leaf and not hasattr(each, "device_mesh")]
    for entry in entries:
        entry.fuse(layer)
    return entries


def before_forward(layer: Any, block: Any, first_microbatch: bool | None) -> None:
    """A first microbatch's forward begins a sum, which the first backward after it, of any microbatch, overwrites."""
    if layer.fuse_wgrad_accumulation:
        for entry in fused_entries(layer, block):
            entry.restarts |= bool(first_microbatch) and not in_backward()
    elif running_ddp() is not None:
        raise ValueError(
            "DistributedDataParallel would not reduce what backward_dw() computes. Build the layer with "
            "delay_wgrad_compute=False, or use distfp8.sync_gradients in place of the wrapper."
        )
    bypassing.add(layer)
    _serve_pipelines()


def is_owing(layer: Any) -> bool:
    return any(projection.wgrad_queue for projection in layer._projections)


def finish_wgrad_queues(modules: Iterable[nn.Module]) -> None:
    """For whatever needs the whole gradients. The calls of backward_dw that follow have nothing left to do."""
    for layer in (each for each in modules if each in bypassing):
        counts = [(each.wgrad_queue, each.wgrad_queue.ahead + len(each.wgrad_queue)) for each in layer._projections]  # type: ignore[union-attr]
        while is_owing(layer):
            layer.backward_dw()  # type: ignore[operator]
        for wgrad_queue, count in counts:
            wgrad_queue.ahead = count


def _serve_pipelines() -> None:
    """torch's stages know only `grad`."""
    if (stage := stage_class()) is not None:
        patch_stages(stage, _scale_gradients, _weight_pass)


def _scale_gradients(original: Callable[..., None], stage: Any, grad_scale_factor: int) -> None:
    if grad_scale_factor != 1:
        finish_wgrad_queues(stage.submod.modules())
        for weight in fused_weights(stage.submod):
            if (buffer := main_grad_of(weight)) is not None and buffer is not weight.grad:
                buffer.div_(grad_scale_factor)
    original(stage, grad_scale_factor)


def _weight_pass(original: Callable[..., None], stage: Any, *args: Any, **kwargs: Any) -> None:
    bare = [weight for weight in fused_weights(stage.submod) if weight.grad is None]
    original(stage, *args, **kwargs)
    for weight in bare:
        weight.grad = None  # main_grad has it all


class Replayed:
    """The host's part of a graphed call. Its graph always adds to main_grad, since the order of the backwards decides
    which one overwrites. Make it just after the forward that is captured."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = fusing_layers(module)
        entries = self._entries()
        self._restarts = [entry.restarts for entry in entries]
        for entry in entries:
            entry.restarts = False

    def _entries(self) -> list[Entry]:
        return [entry for layer in self._layers for entry in fused_entries(layer)]

    def forward(self) -> None:
        for entry, restarts in zip(self._entries(), self._restarts):
            entry.restarts |= restarts
        bypassing.update(self._layers)
        _serve_pipelines()

    @contextmanager
    def backward(self) -> Iterator[None]:
        """A backward that does not want the weights' gradients leaves main_grad as it was."""
        kept: dict[Tensor, Tensor] = {}
        for weight in (each for layer in self._layers for each in trained_weights(layer)):
            buffer: Any = main_grad_of(weight)
            if use_of(get_gradient_edge(weight).node) == Use.NONE:
                kept[buffer] = buffer.clone()
            elif (entry := known_entry(weight)) is not None and entry.open_main_grad():
                buffer.zero_()
        yield
        if kept:
            foreach_copy_(list(kept), list(kept.values()))
