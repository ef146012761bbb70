"""Running code around a module's forward, while the module keeps its class, its signature and its hooks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from distfp8._torch import any_global_hooks, hooks_of

Place = tuple[nn.Module, str]  # of a parameter

# They look at no activation, or only when the call asks for hidden states.
_BLIND = ("torch.distributed.fsdp.", "transformers.utils.output_capturing")


def surround(module: nn.Module, around: Callable[..., Any]) -> None:
    """`around` gets the forward as it was, and then its arguments."""
    module.forward = functools.update_wrapper(functools.partial(around, module.forward), module.forward)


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


def _looks(hook: Any) -> bool:
    blind = (getattr(hook, "__module__", None) or "").startswith(_BLIND)
    return not blind and getattr(hook, "__name__", "") != "make_inputs_require_grads"


def is_watched(module: nn.Module) -> bool:
    """Whether a hook would miss its call, or see other shapes than the model's own."""
    return any(hooks and any(map(_looks, hooks.values())) for hooks in hooks_of(module)) or any_global_hooks()
