"""An nn.Linear that runs as our Linear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8.integrations.layouts import Layouts, local_parameters
from distfp8.layers.arguments import workspace_of
from distfp8.layers.base import Layer
from distfp8.layers.linear import Linear
from distfp8.layers.projection import Projection, Shape
from distfp8.layers.stored import active_storage
from distfp8.scaling.autocast import Mode, active_mode
from distfp8.scaling.binding import Binding
from distfp8.tensor_parallel.linear import Overlap

_MODULE_STATE = frozenset(vars(nn.Module()))


class _Adopted(Projection):
    """Its parameters are an nn.Linear's: a missing bias is None, and shards are DTensors that describe themselves."""

    def __init__(self, former: Projection, mode: str | None, tp_size: int) -> None:
        if active_storage() is not None:
            raise ValueError("An nn.Linear keeps its parameters, so it cannot be converted in quantized_model_init.")
        shape = Shape.of(former.in_features, former.out_features, mode, None)
        super().__init__("", shape, False, None, tp_size)
        self.slots, self.biases = former.slots, []

    def tags(self, layer: Layer) -> dict[str, dict[str, Any]]:
        return {}

    def parameters(self, layer: Any, biased: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        weight, bias = layer.weight, layer.bias
        if self.shape.mode is not None:
            weight, bias = local_parameters(weight, bias, self.mode == "row" and layer.sequence_parallel)
        return weight, None, bias


class ConvertedLinear(Linear, nn.Linear):  # type: ignore[misc]
    """Made from an nn.Linear by changing its class, so that its parameters, hooks and references to it all stay."""

    _binding: Binding | None = None
    _layouts: Layouts | None = None

    @staticmethod
    def of(module: nn.Linear) -> "ConvertedLinear":
        if not isinstance(module, ConvertedLinear):
            out_features, in_features = module.weight.shape
            like = Linear(in_features, out_features, device=torch.device("meta"))
            like._projections = [_Adopted(like._projections[0], None, 1)]
            like.use_bias = module.bias is not None
            vars(module).update({name: value for name, value in vars(like).items() if name not in _MODULE_STATE})
            module.__class__ = ConvertedLinear
        assert isinstance(module, ConvertedLinear)
        return module

    def bind(self, binding: Binding | None) -> None:
        self._binding = binding
        if binding is not None:
            binding.join(self._projections[0].slots, self.weight.device)

    def split(self, mesh: DeviceMesh, layouts: Layouts, overlap: Overlap) -> None:
        """Make it tensor parallel. The caller turns the parameters into DTensors on `mesh`."""
        self._projections = [_Adopted(self._projections[0], layouts.mode, mesh.size())]
        self.tp_size, self._tp, self.parallel_mode = mesh.size(), workspace_of(mesh.get_group()), layouts.mode
        self.sequence_parallel = layouts.sequence_dim is not None if self.tp_size > 1 else None
        self._layouts, self._overlap = layouts, overlap
        self._groups_changed()

    def _mode(self) -> Mode:
        mode, binding = active_mode(self), self._binding
        return Mode(binding.precision, mode.checkpointed) if mode.outside and binding is not None else mode

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:  # type: ignore[override]
        if (layouts := self._layouts) is None:
            return self._project(input, is_first_microbatch)
        mesh = self.weight.device_mesh  # type: ignore[attr-defined]
        return layouts.leave(self._project(layouts.enter(input, mesh), is_first_microbatch), mesh)

    def reset_parameters(self) -> None:  # type: ignore[override]
        nn.Linear.reset_parameters(self)
        self._projections[0].slots.drop_cache()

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


def is_convertible(module: nn.Module) -> bool:
    """A subclass or a replaced forward may do more than nn.Linear, or never be called."""
    return isinstance(module, ConvertedLinear) or (type(module) is nn.Linear and "forward" not in vars(module))
