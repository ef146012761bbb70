"""A fused block's linears, with any of PEFT's LoRA adapters on them.

`scatters` is the tensor-parallel group, if its ranks split the tokens between blocks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distfp8.functional.activation import activated
from distfp8.functional.attention_arguments import autocast
from distfp8.functional.collectives import SumGradient
from distfp8.functional.dense import LinearCall, dense
from distfp8.functional.dense_config import Skip
from distfp8.functional.inputs import compute_dtype
from distfp8.functional.norm import Norm, normalize
from distfp8.module.converted import Converted, ConvertedLinear
from distfp8.module.frozen import cast_of
from distfp8.module.roles import is_adapted
from distfp8.quantization.stack import Mode

_UNQUANTIZED = Mode(None, False)


def summed(parameter: Tensor, scatters: int | None) -> Tensor:
    """One that acts on the tokens between blocks."""
    return parameter if scatters is None else SumGradient.apply(parameter, scatters)


def is_lora(linear: Any) -> bool:
    """Of the plain kind."""
    kind = type(linear)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear") and not linear.lora_variant


def base_of(linear: Any) -> Any:
    return linear.base_layer if is_adapted(linear) else linear


def can_fuse(linear: Any) -> bool:
    """An adapter that is merged and disabled is taken out by its own forward."""
    adapted = is_lora(linear) and not (linear.merged and linear.disable_adapters)
    return type(linear.base_layer if adapted else linear) is ConvertedLinear


def _active_adapters(linear: Any) -> list[str]:
    if not is_adapted(linear) or linear.merged or linear.disable_adapters:
        return []
    return [each for each in linear.active_adapters if each in linear.lora_A]


class Gemm(NamedTuple):
    """Linears of one input. They take the first one's scaling state."""

    name: str  # by which `ub_cfgs` knows it
    linears: Sequence[Any]
    scatters: int | None

    @property
    def adapted(self) -> bool:
        return any(map(_active_adapters, self.linears))

    @property
    def bases(self) -> list[Any]:
        return list(map(base_of, self.linears))

    def call(self) -> LinearCall:
        first, *_ = bases = self.bases
        if (cast := cast_of(bases)) is not None:
            joined = () if first.bias is None else (torch.cat([each.bias for each in bases]),)
            return LinearCall((cast.data,), cast.scale_inv, joined, first._projections[0].slots.handle)
        found = [each._projections[0].parameters(each, True) for each in bases]
        weights, biases = (tuple([part for each in found for part in each[i]]) for i in (0, 2))
        parallel = first._parallel(first._projections[0])
        if parallel is not None:
            parallel = parallel._replace(sequence=self.scatters is not None, name=self.name)
            biases = biases if parallel.column else tuple([summed(each, self.scatters) for each in biases])
        recast = first._is_fsdp_managed_module or parallel is None  # a rank's share is small, and may be a copy
        return LinearCall(weights, None, biases, first._projections[0].slots.handle, parallel, recast)

    def with_adapters(self, x: Tensor) -> Tensor:
        """All adapters make one term, which the GEMM adds: their up-projections lie along one matrix's diagonal."""
        x, names = autocast(x), list(map(_active_adapters, self.linears))
        if not any(names):
            return _dense(x, [self], None, None, None, Skip.NONE)
        inputs, downs, ups, blocks, biases = [], [], [], [], []
        for linear, base, own in zip(self.linears, self.bases, names):
            inputs += [linear.lora_dropout[name](x) for name in own]
            downs += [self._thin(linear.lora_A[name], 1, x.dtype) for name in own]
            ups += (found := [self._thin(linear.lora_B[name], linear.scaling[name], x.dtype) for name in own])
            rows = base._projections[0].out_features
            blocks.append(_joined([each.weight for each in found] or [x.new_empty(rows, 0)], 1))
            biases.append((rows, [each.bias for each in found if each.bias is not None]))
        if all([each is x for each in inputs]):
            down = downs[0]._replace(weight=_joined([each.weight for each in downs], 0)).of(x)
        else:
            down = _joined([each.of(dropped) for each, dropped in zip(downs, inputs)], -1)
        bias = None
        if any([terms for _, terms in biases]):
            bias = torch.cat([sum(terms, x.new_zeros(rows)) for rows, terms in biases])
        up = ups[0]._replace(weight=blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks), bias=bias)
        return _dense(x, [self], None, None, up.of(down), Skip.NONE)

    def _thin(self, linear: nn.Linear, scale: float, dtype: torch.dtype) -> "_Thin":
        """The one of a pair that lies beside the split features is split too."""
        call = self._replace(name="", linears=[linear]).call() if isinstance(linear, Converted) else None
        if call is None:
            found = [summed(each, self.scatters) for each in (linear.weight, linear.bias) if each is not None]
        else:
            found = [_joined(each, 0) for each in (call.weights, call.biases) if each]
        return _Thin(linear, call, *[(each if scale == 1 else each * scale).to(dtype) for each in found])


class _Thin(NamedTuple):
    """An adapter's linear, in the activations' dtype."""

    module: nn.Linear
    split: LinearCall | None
    weight: Tensor
    bias: Tensor | None = None

    def of(self, x: Tensor) -> Tensor:
        if self.split is None:
            return F.linear(x, self.weight, self.bias)
        biases = () if self.bias is None else (self.bias,)
        call = self.split._replace(weights=(self.weight,), biases=biases, recast=False)
        return dense(self.module, x, (call,), _UNQUANTIZED)


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """As `plan.cat`, which the compiler cannot trace."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _dense(x: Tensor, gemms: Sequence[Gemm], norm: Norm | None, activation: int | None, addend: Any, skip: int) -> Any:
    calls, (first, *others) = tuple([each.call() for each in gemms]), [each for gemm in gemms for each in gemm.bases]
    # Under torch.autocast the residual stream keeps its own dtype, so it passes the block by.
    passes = skip == Skip.FORK and compute_dtype(first, x, calls[0].weights[0], None) != x.dtype
    last_run = first._projections[0].last_run
    out = dense(
        first, x, calls, first._mode(), norm, activation, addend, Skip.NONE if passes else skip, last_run=last_run
    )
    for linear in others:
        linear._projections[0].last_run.note_like(last_run)
    return (out, x) if passes else out


def project(
    x: Tensor,
    *gemms: Gemm,
    norm: Norm | None = None,
    activation: int | None = None,
    addend: Tensor | None = None,
    skip: int = Skip.NONE,
) -> Any:
    """As `dense`. Adapters read what that never writes, the norm's and the activation's outputs, so they part it."""
    if not any(each.adapted for each in gemms):
        return _dense(x, gemms, norm, activation, addend, skip)
    out = gemms[0].with_adapters(x if norm is None else normalize(x, norm))
    if activation is not None:
        out = gemms[1].with_adapters(activated(out, activation))
    addend = x if skip == Skip.ADD else addend
    return (out, x) if skip == Skip.FORK else out if addend is None else addend + out
