"""An nn.Linear that runs as our Linear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.layers.linear import Linear
from distfp8.layers.stored import active_storage
from distfp8.scaling.autocast import Mode, active_mode
from distfp8.scaling.binding import Binding

_MODULE_STATE = frozenset(vars(nn.Module()))


class ConvertedLinear(Linear, nn.Linear):  # type: ignore[misc]
    """Made from an nn.Linear by changing its class, so that its parameters, hooks and references to it all stay."""

    _binding: Binding | None = None

    @staticmethod
    def of(module: nn.Linear) -> "ConvertedLinear":
        if not isinstance(module, ConvertedLinear):
            become(module, module.in_features, module.out_features)
        assert isinstance(module, ConvertedLinear)
        return module

    def bind(self, binding: Binding | None) -> None:
        self._binding = binding
        if binding is not None:
            binding.join(self._projections[0].slots, self.weight.device)

    def _mode(self) -> Mode:
        mode, binding = active_mode(self), self._binding
        return Mode(binding.precision, mode.checkpointed) if mode.outside and binding is not None else mode

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:  # type: ignore[override]
        return self._project(input, is_first_microbatch)

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)

    def extra_repr(self) -> str:
        recipe = None if self._binding is None else type(self._binding.recipe).__name__
        mode = "" if self.parallel_mode is None else f", parallel_mode={self.parallel_mode}"
        return f"{nn.Linear.extra_repr(self)}, recipe={recipe}{mode}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.bind(self._binding)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.bind(self._binding)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.bind(self._binding)
        if self._binding is not None:
            self._binding.forget_step()


def become(module: nn.Linear, in_features: int, out_features: int, **arguments: Any) -> None:
    """Give `module` all that `Linear(in_features, out_features, **arguments)` has, but for its parameters."""
    if active_storage() is not None:
        raise ValueError("An nn.Linear keeps its parameters, so it cannot be converted inside quantized_model_init.")
    like = Linear(in_features, out_features, bias=module.bias is not None, device=torch.device("meta"), **arguments)
    vars(module).update({name: value for name, value in vars(like).items() if name not in {*_MODULE_STATE, "bias"}})
    module.__class__ = ConvertedLinear
