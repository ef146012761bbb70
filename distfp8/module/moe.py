"""MixtureOfExperts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from distfp8.functional.inputs import check_choice, check_sizes, compute_dtype
from distfp8.module.base import Layer
from distfp8.module.experts import Experts
from distfp8.module.mlp import LayerNormMLP
from distfp8.module.norm import LayerNorm, RMSNorm
from distfp8.module.projection import InitMethod
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.module.router import Router, draw


class SharedExperts(LayerNormMLP):
    """The MLP that every token takes. Its norm is the mixture's. If `gated`, its output is multiplied by
    sigmoid(x @ gate_weight.T)."""

    def __init__(self, hidden_size: int, ffn_hidden_size: int, gated: bool, **options: Any) -> None:
        self.gated = gated
        super().__init__(hidden_size, ffn_hidden_size, **options)

    def _add_norm(self, features: int, normalization: str, eps: float, zero_centered: bool, **factory: Any) -> None:
        self.gate_weight = nn.Parameter(torch.empty(1, features, **factory)) if self.gated else None

    def _norm(self) -> None:
        return None

    def _draw(self) -> None:
        ProjectionLayer._draw(self)
        if self.gate_weight is not None:
            draw(self.gate_weight, self._projections[0].init_method)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, residual: Tensor | None = None) -> Tensor:
        dtype = compute_dtype(self, inp, self._weights(self._projections[0])[0], None)
        alike = residual is None or (residual.shape, residual.dtype, residual.device) == (inp.shape, dtype, inp.device)
        if alike and self.gate_weight is None:
            return self._project(inp, is_first_microbatch, residual)
        out = self._project(inp, is_first_microbatch)
        out = out if self.gate_weight is None else out * linear(inp, self.gate_weight).sigmoid()
        return out if residual is None else out + residual


class MixtureOfExperts(Layer):
    """experts(y, *router(y)) + shared_experts(y), where y is the input, or its norm under a `normalization`.

    `ffn_hidden_size` is one expert's width, and `shared_ffn_hidden_size` that of all the shared ones together, to which
    the `ub_*` flags apply. `bias` is for both kinds, and `router_bias` for the logits. Other keywords are `Router`'s.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        top_k: int,
        *,
        shared_ffn_hidden_size: int | None = None,
        shared_gate: bool = False,
        activation: str = "swiglu",
        activation_params: dict[str, Any] | None = None,
        bias: bool = False,
        router_bias: bool = False,
        normalization: str | None = None,
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        ep_group: dist.ProcessGroup | None = None,
        capacity: float | None = None,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        ub_overlap_ag: bool | None = None,
        ub_overlap_rs: bool | None = None,
        ub_overlap_rs_dgrad: bool | None = None,
        ub_bulk_dgrad: bool | None = None,
        ub_bulk_wgrad: bool | None = None,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        name: str | None = None,
        **routing: Any,
    ) -> None:
        super().__init__(tp_group, tp_size)
        check_choice("normalization", normalization, (None, "LayerNorm", "RMSNorm"))
        if shared_gate and shared_ffn_hidden_size is None:
            raise ValueError("shared_gate=True has no shared experts to gate. Give shared_ffn_hidden_size too.")
        self.sequence_parallel = bool(sequence_parallel) if self.tp_size > 1 else None
        self.return_layernorm_output, self.name = return_layernorm_output, name
        placed: dict[str, Any] = {"params_dtype": params_dtype, "device": device}
        self.norm = None
        if normalization is not None:
            kind = LayerNorm if normalization == "LayerNorm" else RMSNorm
            self.norm = kind(
                hidden_size, eps, self.sequence_parallel, zero_centered_gamma=zero_centered_gamma, **placed
            )
        placed |= {"tp_group": tp_group, "tp_size": tp_size, "sequence_parallel": sequence_parallel}
        self.router = Router(
            num_experts, hidden_size, top_k, bias=router_bias, init_method=init_method, **placed, **routing
        )
        mlp: dict[str, Any] = placed | {
            "activation": activation,
            "activation_params": activation_params,
            "bias": bias,
            "set_parallel_mode": set_parallel_mode,
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "name": name,
        }
        self.experts = Experts(num_experts, hidden_size, ffn_hidden_size, ep_group=ep_group, capacity=capacity, **mlp)
        self.shared_experts = None
        if shared_ffn_hidden_size is not None:
            check_sizes(shared_ffn_hidden_size=shared_ffn_hidden_size)
            mlp |= {"ub_overlap_ag": ub_overlap_ag, "ub_overlap_rs": ub_overlap_rs, "ub_bulk_dgrad": ub_bulk_dgrad}
            mlp |= {"ub_overlap_rs_dgrad": ub_overlap_rs_dgrad, "ub_bulk_wgrad": ub_bulk_wgrad}
            self.shared_experts = SharedExperts(hidden_size, shared_ffn_hidden_size, shared_gate, **mlp)

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        *,
        padding_mask: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The output plus `residual`, and under `return_layernorm_output` also y. `padding_mask` is `Router`'s."""
        y = inp if self.norm is None else self.norm(inp)
        # A graphed router takes just the arguments of its samples.
        index, weights = self.router(y) if padding_mask is None else self.router(y, padding_mask)
        if self.shared_experts is not None:
            residual = self.shared_experts(y, is_first_microbatch, residual)
        out = self.experts(y, index, weights, is_first_microbatch, residual=residual)
        return (out, y) if self.return_layernorm_output else out
