"""LayerNorm and RMSNorm, alone and as the first step of a fused layer."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8.functional import collectives
from distfp8.functional.inputs import check_choice, check_eps, check_sizes, compute_dtype
from distfp8.functional.norm import Norm, normalize
from distfp8.module.arguments import default_device
from distfp8.module.base import ParameterLayer
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.quantization.stack import constant


def _parameters(shape: tuple[int, ...], eps: float, biased: bool, **factory: Any) -> tuple[Any, Any]:
    check_eps("eps", eps)
    return nn.Parameter(torch.empty(shape, **factory)), nn.Parameter(torch.empty(shape, **factory)) if biased else None


def _reset(weight: Tensor, bias: Tensor | None, zero_centered: bool) -> None:
    nn.init.constant_(weight, 0.0 if zero_centered else 1.0)
    if bias is not None:
        nn.init.zeros_(bias)


class _Normalizing(ParameterLayer):
    weight: Any
    bias: Any
    zero_centered_gamma = False

    def _tags(self) -> dict[str, dict[str, Any]]:
        tags = {} if self.sequence_parallel is None else {"sequence_parallel": self.sequence_parallel}
        return dict.fromkeys(self._parameters, tags)

    def _draw(self) -> None:
        if self.weight is not None:
            _reset(self.weight, self.bias, self.zero_centered_gamma)


class _Norm(_Normalizing):
    _biased: bool

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if (normalized_shape is None) == (hidden_size is None) or None not in (dtype, params_dtype):
            raise ValueError("Give one of normalized_shape and hidden_size, and at most one of dtype and params_dtype.")
        given: Any = hidden_size if normalized_shape is None else normalized_shape
        self.normalized_shape = tuple(given) if isinstance(given, Iterable) else (given,)
        for size in self.normalized_shape or (0,):
            check_sizes(normalized_shape=size)
        self.eps, self.zero_centered_gamma, self.sequence_parallel = eps, zero_centered_gamma, sequence_parallel
        factory = {"dtype": dtype or params_dtype, "device": default_device(device)}
        self.weight, self.bias = _parameters(self.normalized_shape, eps, self._biased, **factory)
        self._initialise()

    def forward(self, inp: Tensor) -> Tensor:
        shape = self.normalized_shape
        if tuple(inp.shape[-len(shape) :]) != shape:
            raise ValueError(f"The input's shape {list(inp.shape)} must end in normalized_shape={list(shape)}.")
        x = inp.to(compute_dtype(self, inp, self.weight, None)).reshape(-1, math.prod(shape))
        bias = None if self.bias is None else self.bias.flatten()
        return normalize(x, Norm(self.weight.flatten(), bias, self.eps, self.zero_centered_gamma)).view(inp.shape)


class LayerNorm(_Norm):
    """(x - mean) / sqrt(variance + eps) * weight + bias. With `zero_centered_gamma` it multiplies by 1 + weight."""

    _biased = True


class RMSNorm(_Norm):
    """x / sqrt(mean(x²) + eps) * weight. With `zero_centered_gamma` it multiplies by 1 + weight."""

    _biased = False


class HeadNorm(_Normalizing):
    """LayerNorm, RMSNorm, or x / sqrt(sum(x²) + eps), over a head's channels.

    All heads share its parameters, so a tensor-parallel rank's gradient covers only its own heads. Under sequence
    parallelism that is left for the trainer to sum, as every norm's is. Otherwise the backward sums it.
    """

    def __init__(
        self,
        kind: str,
        head_dim: int,
        eps: float,
        *,
        sequence_parallel: bool,
        params_dtype: torch.dtype | None,
        device: torch.device | str | None,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
    ) -> None:
        super().__init__(tp_group, tp_size)
        check_choice("qk_norm_type", kind, ("RMSNorm", "LayerNorm", "L2Normalization"))
        check_eps("qk_norm_eps", eps)
        self.kind, self.head_dim, self.eps = kind, head_dim, eps
        self.sequence_parallel = sequence_parallel if self.tp_size > 1 else None
        for name, present in (("weight", kind != "L2Normalization"), ("bias", kind == "LayerNorm")):
            data = torch.empty(head_dim, dtype=params_dtype, device=default_device(device))
            self.register_parameter(name, nn.Parameter(data) if present else None)
        self._initialise()

    def forward(self, inp: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        eps, x = constant(self.eps), inp.reshape(-1, self.head_dim)
        if weight is None:  # a sum of squares is their mean, but for a factor
            gain = x.new_full((self.head_dim,), self.head_dim**-0.5, dtype=torch.promote_types(x.dtype, torch.float32))
            return normalize(x, Norm(gain, None, eps / self.head_dim)).view(inp.shape)
        x = x.to(compute_dtype(self, x, weight, None))
        self._require_tp_group()
        if self._tp is not None and not self.sequence_parallel:
            weight = collectives.SumGradient.apply(weight, self._tp.handle)
            bias = None if bias is None else collectives.SumGradient.apply(bias, self._tp.handle)
        return normalize(x, Norm(weight, bias, eps)).view(inp.shape)

    def extra_repr(self) -> str:
        return f"{self.kind}, {self.head_dim}, eps={self.eps}"


class NormedLayer(ProjectionLayer):
    """A norm before the projections. Returns (out[, bias][, norm's output]), or `out` alone."""

    return_layernorm_output: bool
    return_layernorm_output_gathered: bool

    def _add_norm(self, features: int, normalization: str, eps: float, zero_centered: bool, **factory: Any) -> None:
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization, self.eps, self.zero_centered_gamma = normalization, eps, zero_centered
        biased = normalization == "LayerNorm"
        self.layer_norm_weight, self.layer_norm_bias = _parameters((features,), eps, biased, **factory)

    def _draw(self) -> None:
        _reset(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)
        super()._draw()

    def _own_norm(self) -> Norm:
        return Norm(self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)

    def _norm(self) -> Norm | None:
        return None if self.return_layernorm_output else self._own_norm()

    def _norm_and_project(self, inp: Tensor, first_microbatch: bool | None) -> Tensor | tuple[Tensor, ...]:
        first, extras = self._projections[0], []
        if self.return_layernorm_output:
            dtype = compute_dtype(self, inp, self.layer_norm_weight, first.in_features)
            inp = normalize(inp.to(dtype), self._own_norm())
        out = self._project(inp, first_microbatch)
        if self.return_layernorm_output:
            parallel = self._parallel(first) if self.return_layernorm_output_gathered else None
            extras.append(collectives.gather_tokens(inp, parallel.group) if parallel and parallel.sequence else inp)
        extras = [self._projections[-1].bias(self).to(out.dtype), *extras] if self.return_bias else extras
        return (out, *extras) if extras else out
