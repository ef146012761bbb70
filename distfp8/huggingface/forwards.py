"""Running code around a module's forward, while the module keeps its class, its signature and its hooks."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distfp8._torch import any_global_hooks, hooks_of

Place = tuple[nn.Module, str]  # of a parameter

# They look at no activation, or only when the call asks for hidden states.
_BLIND = ("torch.distributed.fsdp.", "transformers.utils.output_capturing")
_CACHES = ("cache", "past_key_values", "layer_past", "use_cache")


class _Forward(functools.partial):
    """Unlike a bound method, it is copied with what it holds."""

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate wraps this, and binds the result to the module again."""

        def unbound(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        own, first = inspect.signature(self), inspect.signature(unbound).parameters["_"]
        vars(unbound)["__signature__"] = own.replace(parameters=[first, *own.parameters.values()])
        return unbound


def surround(module: nn.Module, around: Callable[..., Any]) -> None:
    """`around` gets the forward as it was, and then its arguments."""
    module.forward = functools.update_wrapper(_Forward(around, module.forward), module.forward)


def checkpoint_whole(layer: Any) -> None:
    """Newer transformers checkpoint inside a layer's own forward, which would leave out all that stands around that."""
    in_call = any("__call__" in vars(kind) for kind in type(layer).__mro__ if kind is not nn.Module)
    if "forward" in vars(layer) and hasattr(type(layer), "gradient_checkpointing") and not in_call:
        surround(layer, functools.partial(_checkpointed, layer))


def _checkpointed(layer: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
        return own(*args, **kwargs)
    if not getattr(layer, "_can_checkpoint_with_cache", False):  # which a recompute would fill again
        kwargs |= {name: None for name in _CACHES if name in kwargs}

    def run(*inputs: Any) -> Any:
        with setting(layer, gradient_checkpointing=False):
            return own(*inputs, **kwargs)

    return layer._gradient_checkpointing_func(run, *args)


@contextmanager
def setting(owner: object, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


@contextmanager
def substituted(values: dict[Place, Tensor]) -> Iterator[None]:
    before = {(module, name): module._parameters[name] for module, name in values}
    try:
        _put(values)
        yield
    finally:
        _put(before)


def _put(values: dict[Place, Any]) -> None:
    for (module, name), value in values.items():
        module._parameters[name] = value


def below(module: nn.Module) -> list[Any]:
    """Its descendants, without the names and the memo that make `modules()` slow."""
    found = [module]
    for each in found:
        found += [child for child in each._modules.values() if child is not None] if each._modules else ()
    return found[1:]


def _looks(hook: Any) -> bool:
    blind = (getattr(hook, "__module__", None) or "").startswith(_BLIND)
    return not blind and getattr(hook, "__name__", "") != "make_inputs_require_grads"


def is_watched(module: nn.Module) -> bool:
    """Whether a hook would miss its call, or see other shapes than the model's own."""
    hooks = hooks_of(module)
    return (any(hooks) and any(_looks(hook) for kind in hooks for hook in kind.values())) or any_global_hooks()
