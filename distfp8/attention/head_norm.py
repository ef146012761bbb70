"""The norms of each head's queries and keys."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8.derivatives import higher_order
from distfp8.functional import collectives
from distfp8.functional.inputs import compute_dtype
from distfp8.functional.norm import Norm, normalize
from distfp8.module.arguments import check_choice, default_device
from distfp8.module.base import Layer
from distfp8.quantization.stack import constant
from distfp8.tensor_parallel.operations import all_gather


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: int) -> Tensor:
        ctx.group = group
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, partial: Tensor) -> tuple[Tensor, None]:
        if higher_order(partial):
            return collectives.summed(partial, ctx.group), None
        return all_gather(partial[None], ctx.group).sum(0), None


class HeadNorm(Layer):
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
        if not eps >= 0:
            raise ValueError(f"qk_norm_eps={eps} must be at least 0.")
        self.kind, self.head_dim, self.eps = kind, head_dim, eps
        self.sequence_parallel = sequence_parallel if self.tp_size > 1 else None
        for name, present in (("weight", kind != "L2Normalization"), ("bias", kind == "LayerNorm")):
            data = torch.empty(head_dim, dtype=params_dtype, device=default_device(device))
            self.register_parameter(name, nn.Parameter(data) if present else None)
        self._tag_parameters()
        self.reset_parameters(defer_init=any(parameter.is_meta for parameter in self.parameters()))

    def _tags(self) -> dict[str, dict[str, Any]]:
        tags = {} if self.sequence_parallel is None else {"sequence_parallel": self.sequence_parallel}
        return dict.fromkeys(self._parameters, tags)

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Parameters on the meta device first get memory, on the default device."""
        if not defer_init:
            self._leave_meta()
            for name, parameter in self.named_parameters():
                nn.init.constant_(parameter, 1.0 if name == "weight" else 0.0)

    def forward(self, inp: Tensor) -> Tensor:
        weight: Any = self.weight
        bias: Any = self.bias
        eps, x = constant(self.eps), inp.reshape(-1, self.head_dim)
        if weight is None:  # a sum of squares is their mean, but for a factor
            gain = x.new_full((self.head_dim,), self.head_dim**-0.5, dtype=torch.promote_types(x.dtype, torch.float32))
            return normalize(x, Norm(gain, None, eps / self.head_dim)).view(inp.shape)
        x = x.to(compute_dtype(self, x, weight, None))
        self._require_tp_group()
        if self._tp is not None and not self.sequence_parallel:
            weight = _SumGradient.apply(weight, self._tp.handle)
            bias = None if bias is None else _SumGradient.apply(bias, self._tp.handle)
        return normalize(x, Norm(weight, bias, eps)).view(inp.shape)

    def extra_repr(self) -> str:
        return f"{self.kind}, {self.head_dim}, eps={self.eps}"
