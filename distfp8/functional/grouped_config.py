"""What a call of a grouped linear computes, which of its gradients are wanted, and the records of its tensors."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.functional.dense_config import Wgrad
from distfp8.kernels.library import Config
from distfp8.quantization.layers import LayersConfig
from distfp8.quantization.specs import PRECISIONS
from distfp8.quantization.stored_layers import StoredLayers


class Inputs(NamedTuple):
    """Of a call. The weight's parts follow them."""

    x: Any  # [rows, input features]
    counts: Any  # [groups]
    bias: Any  # [groups, output features]
    scale_inv: Any  # of a weight that is in FP8 already


class Kept(NamedTuple):
    """What a forward makes for its backward."""

    counts: Any = None  # as `Groups` takes them
    rows: Tensor | None = None  # the input, in FP8
    rows_scale_inv: Tensor | None = None
    weight: Tensor | None = None  # as `LayersConfig.kept` gives them
    weight_scale_inv: Tensor | None = None


class Gradients(NamedTuple):
    """Or something about each of them. Those of a weight's matrices come joined, one below another."""

    x: Any = None
    bias: Any = None
    weight: Any = None


class GroupedKey(NamedTuple):
    """A call, in plain values."""

    groups: int
    matrix: tuple[int, int]  # the shape of one group's weight
    stacked: bool  # the weight is one tensor
    transposed: bool
    parameter_dtype: torch.dtype
    stored: bool  # in FP8
    recast: bool  # as in `WeightConfig`
    saves_input: bool  # in place of its cast
    spare_rows: bool
    checked: bool  # the host has seen the counts
    dtype: torch.dtype
    precision: str | None
    calibrating: bool
    trains: bool
    first_microbatch: bool | None
    requires_grad: tuple[bool, ...]  # for each of the `Gradients`, or nothing if gradients are off


class GroupedConfig(Config):
    def __init__(self, key: GroupedKey) -> None:
        super().__init__(key)
        self.key, self.precision = key, None if key.precision is None else PRECISIONS[key.precision]
        self.backward_precision = self.precision and self.precision.in_backward()
        self.delayed = key.calibrating if self.precision is None else self.precision.delayed
        self.fast = (False, False, False) if self.precision is None else self.precision.fast
        self.wanted = wanted = Gradients(*map(bool, key.requires_grad or Gradients()))
        self.differentiable = any(wanted)
        self.wgrads = (Wgrad.NOW if wanted.weight else Wgrad.NEVER,)
        self.layers = LayersConfig(key.transposed, key.recast, key.dtype, self.precision)
        self.stored = StoredLayers(key.dtype, self.precision) if key.stored else None
        self.in_features = key.matrix[not key.transposed]
        self.dw_dtypes = (key.dtype if self.backward_precision is None else key.parameter_dtype,)
        rows, columns = key.matrix
        self.dw_shape = (key.groups, rows, columns) if key.stacked else (key.groups * rows, columns)
        keeps_x = self.precision is None or self.precision.override == "high_precision" or key.saves_input
        self.keeps_x, self.keeps_rows = wanted.weight and keeps_x, wanted.weight and not keeps_x
        self.keeps_parts = wanted.x and (key.stored or self.layers.keeps_parameters)


config_of = functools.cache(GroupedConfig)
