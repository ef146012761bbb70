"""What `convert`'s layers share: they were another library's modules, keep its parameters, and have a recipe."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from distfp8.context_parallel.groups import Groups
from distfp8.module.base import Layer
from distfp8.module.projection import Projection, Shape
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.quantization.binding import Binding
from distfp8.quantization.stack import Mode, active_mode
from distfp8.quantization.stored import active_storage
from distfp8.tensor_parallel.config import Overlap
from userbuffers.workspace import Workspace


class Borrowed(Projection):
    """A GEMM with a weight that the module has already, and whose bias is the module's own affair."""

    def __init__(self, name: str, weight: str, shape: Shape, tp_size: int = 1) -> None:
        if active_storage() is not None:
            raise ValueError("A module keeps its parameters, so it cannot be converted in quantized_model_init.")
        super().__init__(name, shape, False, None, tp_size)
        self.weights, self.biases = [weight], []

    def tags(self, layer: Layer) -> dict[str, dict[str, Any]]:
        return {}


class Bound(ProjectionLayer):
    _original: ClassVar[Any]  # the class before
    _binding: Binding | None = None
    _is_hf_initialized = False  # in place of `Layer`'s: transformers knows how to initialise the original class

    # No constructor of ours runs. These are its defaults.
    _tp: Workspace | None = None
    tp_size, _cp, _overlap, return_bias = 1, Groups(), Overlap(), False

    def bind(self, binding: Binding | None) -> None:
        self._binding = binding
        for projection in self._projections:
            if binding is not None:
                binding.join(projection.slots, next(self.parameters()).device)

    def _mode(self) -> Mode:
        mode, binding = active_mode(self), self._binding
        return Mode(binding.precision, mode.checkpointed) if mode.outside and binding is not None else mode

    def _recipe_name(self) -> str | None:
        return None if self._binding is None else type(self._binding.recipe).__name__

    def reset_parameters(self, *args: Any, **kwargs: Any) -> None:
        if hasattr(self._original, "reset_parameters"):
            self._original.reset_parameters(self, *args, **kwargs)
        for projection in self._projections:
            projection.slots.restart()
        if self._binding is not None:
            self._binding.forget_step()

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)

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


def adopt(module: Any, class_for: Callable[[type], type], projections: list[Projection]) -> None:
    """Make `module` an instance of the `Bound` class for its own."""
    keys = [key for each in projections for key in each.state_keys]
    vars(module).update(dict.fromkeys(keys), _projections=projections, sharded_parameters=set())
    kind = class_for(parametrize.type_before_parametrizations(module))
    if parametrize.is_parametrized(module):  # whose class has the properties, and must stay the outermost
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind
    module._groups_changed()


def weight_obstacle(module: nn.Module, name: str, dims: int) -> str | None:
    """Why our GEMMs cannot take the weight of that name, if they cannot."""
    if parametrize.is_parametrized(module, name):  # which reading it would compute
        return None
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor) or weight.dim() != dims or not weight.is_floating_point() or weight.itemsize < 2:
        return f"its {name} is quantized already, or is no {'matrix' if dims == 2 else 'stack of matrices'}"
    return f"its {name} is a {type(weight).__name__}" if hasattr(weight, "__tensor_flatten__") else None
