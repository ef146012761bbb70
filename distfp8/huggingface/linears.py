"""A fused block's linears, with any of PEFT's LoRA adapters on them.

`scatters` is the tensor-parallel group, if its ranks split the tokens between blocks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distfp8.functional.activation import activated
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
        return LinearCall(
            weights, None, biases, first._projections[0].slots.handle, parallel, first._is_fsdp_managed_module
        )

    def with_adapters(self, x: Tensor) -> Tensor:
        out, terms = _dense(x, [self], None, None, None, Skip.NONE), []
        for linear, base in zip(self.linears, self.bases):
            own = [self._term(linear, name, x.to(out.dtype)) for name in _active_adapters(linear)]
            rows = base._projections[0].out_features
            terms.append(sum(own[1:], own[0]) if own else out.new_zeros(()).expand(*out.shape[:-1], rows))
        return out + (terms[0] if len(terms) == 1 else torch.cat(terms, -1))

    def _term(self, linear: Any, name: str, x: Tensor) -> Tensor:
        down = self._thin(linear.lora_A[name], linear.lora_dropout[name](x), 1.0)
        return self._thin(linear.lora_B[name], down, linear.scaling[name])

    def _thin(self, linear: nn.Linear, x: Tensor, scale: float) -> Tensor:
        """In the activations' dtype. The one of a pair that lies beside the split features is split too."""

        def fitted(parameters: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple([(each if scale == 1 else each * scale).to(x.dtype) for each in parameters])

        if isinstance(linear, Converted):
            call = self._replace(name="", linears=[linear]).call()
            call = call._replace(weights=fitted(call.weights), biases=fitted(call.biases), regathered=False)
            return dense(linear, x, (call,), _UNQUANTIZED)
        whole = [summed(each, self.scatters) for each in (linear.weight, linear.bias) if each is not None]
        return F.linear(x, *fitted(whole))


def _dense(x: Tensor, gemms: Sequence[Gemm], norm: Norm | None, activation: int | None, addend: Any, skip: int) -> Any:
    calls, (first, *others) = tuple([each.call() for each in gemms]), [each for gemm in gemms for each in gemm.bases]
    # Under torch.autocast the residual stream keeps its own dtype, so it passes the block by.
    passes = skip == Skip.FORK and compute_dtype(first, x, calls[0].weights[0], None) != x.dtype
    last_run = first._projections[0].last_run
    out = dense(
        first, x, calls, first._mode(), norm, activation, addend, Skip.NONE if passes else skip, last_run=last_run
    )
    for linear in others:
        vars(linear._projections[0].last_run).update(vars(last_run))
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
