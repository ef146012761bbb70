"""A linear layer of PyTorch's or transformers' that runs as our Linear.

It is made by changing the module's class, so that its parameters, hooks and references to it all stay. The new class
derives from the old one.
"""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from distfp8.module.arguments import workspace_of
from distfp8.module.bound import Borrowed, Bound, adopt, weight_obstacle
from distfp8.module.frozen import Frozen, cast_of
from distfp8.module.layouts import Layouts
from distfp8.module.linear import Linear
from distfp8.module.local import local_of
from distfp8.module.projection import Shape
from distfp8.module.roles import features_of, is_conv1d_class
from distfp8.module.spans import Spans
from distfp8.tensor_parallel.config import Overlap
from distfp8.tensor_parallel.uneven import expect_chunks

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


class _Adopted(Borrowed):
    """Its parameters are an nn.Linear's: a missing bias is None, and shards are DTensors that describe themselves."""

    spans: Spans | None = None  # None for an even split
    frozen: Frozen | None = None

    def __init__(self, features: tuple[int, int], mode: str | None = None, tp_size: int = 1) -> None:
        super().__init__("", "weight", Shape.of(*features, mode, None), tp_size)

    def parameters(self, layer: Any, biased: bool) -> tuple[tuple[Tensor, ...], Tensor | None, tuple[Tensor, ...]]:
        weight, bias = layer.weight, layer.bias
        if self.spans is not None:
            column = self.shape.mode == "column"
            weight = self.spans.take(weight, int(not column))
            bias = None if bias is None else self.spans.take(bias, 0) if column else local_of(bias)
        elif self.shape.mode is not None:
            # Under sequence parallelism a row layer's bias sees only this rank's tokens.
            placements = [Partial()] if self.mode == "row" and layer.sequence_parallel else None
            weight, bias = local_of(weight), None if bias is None else bias.to_local(grad_placements=placements)
        elif layer._transposed:
            weight = weight.t()
        if weight.shape != (self.out_features, self.in_features):
            self.follow(layer, [weight])
        return (weight,), None, () if bias is None else (bias,)


class Converted(Bound, Linear):
    """What the converted linears share."""

    _transposed: ClassVar[bool] = False  # the weight is [in, out]
    _layouts: Layouts | None = None
    parallel_mode = None

    @staticmethod
    def of(module: nn.Module) -> "Converted":
        if not isinstance(module, Converted):
            projection = _Adopted(features := features_of(module))
            usual = dict(zip(("in_features", "out_features"), features), use_bias=module.bias is not None, name=None)
            vars(module).update({name: value for name, value in usual.items() if not hasattr(module, name)})
            adopt(module, _converted_class, [projection])
        assert isinstance(module, Converted)
        return module

    def split(self, mesh: DeviceMesh, layouts: Layouts, overlap: Overlap, spans: Spans | None = None) -> None:
        """Make it tensor parallel. The caller turns the parameters into DTensors on `mesh`."""
        whole = self._projections[0]
        whole.follow(self, [self.weight])  # type: ignore[list-item]
        features = [whole.in_features, whole.out_features]
        if spans is not None:
            features[layouts.mode == "column"] = spans.length * mesh.size()
        own = _Adopted((features[0], features[1]), layouts.mode, mesh.size())
        self._projections, own.slots, own.spans = [own], whole.slots, spans
        self.tp_size, self._tp, self.parallel_mode = mesh.size(), workspace_of(mesh.get_group()), layouts.mode
        self.sequence_parallel = layouts.sequence_dim is not None if self.tp_size > 1 else None
        self._layouts, self._overlap = layouts, overlap
        self._groups_changed()

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:  # type: ignore[override]
        if (layouts := self._layouts) is None:
            if self._projections[0].frozen is None or (cast := cast_of([self])) is None:  # type: ignore[attr-defined]
                return self._project(input, is_first_microbatch)
            biases = () if self.bias is None else (self.bias,)
            return self._project(input, is_first_microbatch, given=((cast.data,), cast.scale_inv, biases))
        mesh: Any = self.weight.device_mesh  # type: ignore[union-attr]
        x = layouts.enter(input, mesh)
        if self._tp is not None and self.sequence_parallel and layouts.mode == "row" and x.shape[0] % self.tp_size:
            expect_chunks(x.shape[0], self._tp.handle)
        return layouts.leave(self._project(x, is_first_microbatch), mesh, x.shape[0])

    def extra_repr(self) -> str:
        mode = "" if self.parallel_mode is None else f", parallel_mode={self.parallel_mode}"
        sizes = self._original.extra_repr(self) or f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, recipe={self._recipe_name()}{mode}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle names the original class, since the converted one may exist in no module."""
        return _blank, (self._original,), self.__getstate__()


class ConvertedLinear(Converted, nn.Linear):  # type: ignore[misc]
    _original = nn.Linear


class _ConvertedConv1D(Converted):
    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:  # type: ignore[override]
        return self._project(x, is_first_microbatch)


def _linear(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


class _Products(TorchFunctionMode):
    """Hands `layer` each product with its weight, or with a matrix of that shape which the forward has made: the weight
    after a mask or a cast. Everything else runs as it was written."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        projection = layer._projections[0]
        self._layer, self._weight = layer, layer._parameters.get("weight")
        if self._weight is not None:
            projection.follow(layer, [self._weight.t() if layer._transposed else self._weight])
        self._shape = (projection.out_features, projection.in_features)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear:
            (x, matrix, bias), transposed = _linear(*args, **kwargs), False
        elif func in _MATMULS and len(args) == 2 and not kwargs:
            (x, matrix), bias, transposed = args, None, True
        elif func is torch.addmm and len(args) == 3 and not kwargs:
            (bias, x, matrix), transposed = args, True
        else:
            return func(*args, **kwargs)
        weight = matrix.t() if transposed and matrix.dim() == 2 else matrix
        if not self._takes(weight, bias) or (isinstance(matrix, nn.Parameter) and matrix is not self._weight):
            return func(*args, **kwargs)
        return self._layer._project(x, None, given=((weight,), None, () if bias is None else (bias,)))

    def _takes(self, weight: Tensor, bias: Tensor | None) -> bool:
        fits = weight.shape == self._shape and weight.is_floating_point()
        return fits and (bias is None or bias.shape == self._shape[:1])


class OwnForward(Converted):
    """The subclass's forward runs as it was written, and we do its products with a matrix of the weight's shape."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Products(self):
            return self._original.forward(self, *args, **kwargs)


def _has_own_forward(kind: type) -> bool:
    owner = next(each for each in kind.__mro__ if "forward" in vars(each))
    return owner is not nn.Linear and not is_conv1d_class(owner)


@functools.cache
def _converted_class(original: type) -> type:
    """It has the original's name, by which transformers and wrapping policies know layers."""
    if original is nn.Linear:
        return ConvertedLinear
    transposed = not issubclass(original, nn.Linear)
    ours: tuple[type, ...] = (_ConvertedConv1D,) if transposed else (ConvertedLinear,)
    if _has_own_forward(original):
        ours = (OwnForward,) if transposed else (OwnForward, ConvertedLinear)
    members = {"_original": original, "_transposed": transposed, "__module__": __name__}
    return type(original.__name__, (*ours, original), members)


def _blank(original: type) -> Any:
    return object.__new__(_converted_class(original))


_OUR_NAMES = {*dir(ConvertedLinear), "sharded_parameters", "_projections"} - {*dir(nn.Linear), "_is_hf_initialized"}


def obstacle(module: nn.Module) -> str | None:
    """Why this nn.Linear or Conv1D cannot be converted, if it cannot."""
    if isinstance(module, Converted):
        return None
    if "forward" in vars(module):
        return "its forward was replaced"
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        return "it is lazy, and has no weight until its first call"
    if reason := weight_obstacle(module, "weight", 2):
        return reason
    if taken := sorted(name for name in _OUR_NAMES if hasattr(module, name)):
        return f"it has attributes whose names distfp8 needs: {', '.join(taken)}"
    return None


def is_convertible(module: nn.Module) -> bool:
    """To a tensor-parallel layer, which must be an nn.Linear that does nothing more."""
    if not isinstance(module, nn.Linear) or parametrize.is_parametrized(module):
        return False
    if isinstance(module, Converted):
        return not isinstance(module, OwnForward)
    return not _has_own_forward(type(module)) and (hasattr(module.weight, "device_mesh") or obstacle(module) is None)
