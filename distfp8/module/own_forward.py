"""FP8 inside a forward that a subclass of nn.Linear has written for itself."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


def _linear(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


class Products(TorchFunctionMode):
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
        if func is functional.linear:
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
