"""What a call of experts computes, which of its gradients are wanted, and the records of its tensors."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.functional.dense_config import Wgrad
from distfp8.kernels.activation import is_gated
from distfp8.kernels.library import Config
from distfp8.quantization.layers import LayersConfig
from distfp8.quantization.specs import PRECISIONS


class Inputs(NamedTuple):
    """Of a call, or something about each of them."""

    x: Any  # [..., hidden]
    index: Any  # [tokens, routes]
    weights: Any  # like the index, in FP32 at least
    addend: Any
    fc1_weight: Any
    fc2_weight: Any
    fc1_bias: Any


class Kept(NamedTuple):
    """What a forward makes for its backward. Only `hidden` has a row for each route that is as wide as a layer."""

    hidden: Any = None  # the activation's input
    activation_scale_inv: Any = None
    counts: Any = None
    route_rows: Any = None
    row_tokens: Any = None
    row_weights: Any = None
    route_slots: Any = None  # as in `Spread`
    slot_tokens: Any = None
    tokens: Tensor | None = None  # this rank's own, in FP8
    tokens_scale_inv: Tensor | None = None
    fc1: Tensor | None = None  # as `LayersConfig.kept` gives them
    fc1_scale_inv: Tensor | None = None
    fc2: Tensor | None = None
    fc2_scale_inv: Tensor | None = None


class ExpertsKey(NamedTuple):
    """A call, in plain values."""

    experts: int  # on this rank
    hidden: int
    inner: int  # the activation's width
    activation: int
    interleaved: bool
    transposed: bool
    parameter_dtypes: tuple[torch.dtype, torch.dtype]
    recast: bool
    group: int | None  # the handle of the workspace over which the experts are spread
    capacity: float | None
    dtype: torch.dtype
    precision: str | None
    calibrating: bool
    trains: bool
    first_microbatch: bool | None
    requires_grad: tuple[bool, ...]  # of each of the `Inputs`, or nothing if gradients are off


class ExpertsConfig(Config):
    def __init__(self, key: ExpertsKey) -> None:
        super().__init__(key)
        self.key, self.precision = key, None if key.precision is None else PRECISIONS[key.precision]
        self.backward_precision = self.precision and self.precision.in_backward()
        self.delayed = key.calibrating if self.precision is None else self.precision.delayed
        self.fast = (False, False, False) if self.precision is None else self.precision.fast
        self.wanted = wanted = Inputs(*itertools.islice((*key.requires_grad, *[False] * 7), len(Inputs._fields)))
        self.differentiable = any(wanted)
        self.wgrads = tuple(Wgrad.NOW if each else Wgrad.NEVER for each in (wanted.fc1_weight, wanted.fc2_weight))
        self.layers = LayersConfig(key.transposed, key.recast, key.dtype, self.precision)
        self.widths = (key.inner * (1 + is_gated(key.activation)), key.hidden), (key.hidden, key.inner)
        self.dw_dtypes = (key.dtype,) * 2 if self.backward_precision is None else key.parameter_dtypes
        keeps_x = self.precision is None or self.precision.override == "high_precision"
        keeps = self.layers.keeps_parameters
        self.saves = Inputs(keeps_x and wanted.fc1_weight, False, False, False, keeps and wanted.x, keeps, False)
        self.keeps_tokens = wanted.fc1_weight and not keeps_x


config_of = functools.cache(ExpertsConfig)
