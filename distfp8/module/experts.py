"""Experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8 import _torch
from distfp8.functional import collectives
from distfp8.functional.inputs import activation_index, check_sizes, compute_dtype
from distfp8.functional.mixture import ExpertsCall, check_capacity, check_routes, mixture, plus_bias
from distfp8.kernels.activation import NAMES, is_gated
from distfp8.module.arguments import divide, factory_of, workspace_of
from distfp8.module.base import Sharding
from distfp8.module.projection import InitMethod, Projection, Shape, laid_out_as
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.module.spread import spread
from distfp8.quantization.agreement import linears
from distfp8.tensor_parallel.config import Overlap
from distfp8.tensor_parallel.uneven import Shares
from userbuffers.workspace import Workspace


class StackedProjection(Projection):
    """One GEMM of each of a layer's experts: its parameters have a first dimension for those."""

    def register(self, layer: Any, **factory: Any) -> None:
        if self.storage is not None:
            raise NotImplementedError("Experts cannot be stored in FP8. Build them outside quantized_model_init.")
        (weight,), (bias,), shape = self.weights, self.biases, (layer.num_local_experts, self.out_features)
        layer.register_parameter(weight, nn.Parameter(torch.empty(*shape, self.in_features, **factory)))
        if self.has_bias:
            layer.register_parameter(bias, nn.Parameter(torch.empty(shape, **factory)))
        else:
            setattr(layer, bias, torch.empty(0, **factory))
        if self.mode is not None:
            layer.sharded_parameters.update(self.weights, self.biases * (self.has_bias and self.mode == "column"))
        vars(layer).update(dict.fromkeys(self.state_keys))

    def tags(self, layer: Any) -> dict[str, dict[str, Any]]:
        tags = super().tags(layer)
        for each in tags.values():
            each["partition_dim"] += each["tensor_model_parallel"]
        return tags

    def reset(self, layer: Any, rank: int) -> None:
        """Every rank draws every expert, so that one seed gives one model under any layout."""
        weight, own = getattr(layer, self.weights[0]), layer.local_experts
        values = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
        for expert in range(layer.num_experts):
            (drawn,) = self.drawn(weight, layer.tp_size, rank)
            if expert in own:
                values[expert - own.start] = drawn
        weight.copy_(laid_out_as(weight, values))
        self.slots.restart()
        getattr(layer, self.biases[0]).zero_()


class Experts(ProjectionLayer):
    """`num_experts` MLPs, of which each token takes a weighted sum of a few. No token is dropped.

    `fc1_weight` is [experts, ffn_hidden_size, hidden_size], or under a gated activation the gate's rows and then the up
    projection's, and `fc2_weight` is [experts, hidden_size, ffn_hidden_size].

    Rank r of `ep_group` holds the r-th share of the experts. Each call then sizes its buffers by its counts, for which
    the host waits. With a `capacity` they hold so many times the mean load instead, and more is an error.
    `set_parallel_mode` splits each expert over `tp_group`, as in `LayerNormMLP`.
    """

    return_bias = False
    fc1_weight: Tensor
    fc2_weight: Tensor
    fc1_bias: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        activation: str = "swiglu",
        activation_params: dict[str, Any] | None = None,
        bias: bool = False,
        ep_group: dist.ProcessGroup | None = None,
        capacity: float | None = None,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size, sequence_parallel, Overlap(), get_rng_state_tracker)
        check_sizes(num_experts=num_experts, hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size)
        check_capacity(capacity)
        self._ep, self._index = workspace_of(ep_group), activation_index(activation, activation_params)
        if num_experts % self.ep_size:
            raise ValueError(f"num_experts={num_experts} does not divide among {self.ep_size} expert-parallel ranks.")
        divide("ffn_hidden_size", ffn_hidden_size, self.tp_size if set_parallel_mode else 1)
        self.num_experts, self.num_local_experts = num_experts, num_experts // self.ep_size
        self.hidden_size, self.ffn_hidden_size, self.use_bias = hidden_size, ffn_hidden_size, bias
        self.activation, self.activation_params = activation, activation_params and dict(activation_params)
        self.capacity, self.set_parallel_mode, self.name = capacity, set_parallel_mode, name
        self.fuse_wgrad_accumulation, self.delay_wgrad_compute = fuse_wgrad_accumulation, delay_wgrad_compute
        sections = (ffn_hidden_size,) * (1 + is_gated(self._index))
        up = Shape(hidden_size, {"": sections}, "column" if set_parallel_mode else None)
        down = Shape(ffn_hidden_size, {"": (hidden_size,)}, "row" if set_parallel_mode else None)
        fc1 = StackedProjection("fc1_", up, bias, init_method, self.tp_size)
        fc2 = StackedProjection("fc2_", down, bias, output_layer_init_method, self.tp_size)
        self._build([fc1, fc2], factory_of(params_dtype, device))
        spread(self, ep_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._index = activation_index(self.activation, self.activation_params)  # it is this process's own

    @property
    def ep_group(self) -> dist.ProcessGroup | None:
        return None if self._ep is None else self._ep.group

    @property
    def ep_size(self) -> int:
        return 1 if self._ep is None else self._ep.size

    @property
    def local_experts(self) -> range:
        """The indices of this rank's."""
        first = 0 if self._ep is None else self._ep.rank * self.num_local_experts
        return range(first, first + self.num_local_experts)

    def _workspaces(self, tensor_parallel: bool = True) -> list[Workspace]:
        """The experts' group comes last, so that its ranks end a reduction alike, however the groups cross."""
        others = [each for each in super()._workspaces(tensor_parallel) if each is not self._ep]
        return others if self._ep is None else [*others, self._ep]

    def _groups_changed(self) -> None:
        super()._groups_changed()
        if self._ep is not None:
            crosses = self._tp is not None and len({*self._tp.ranks} & {*self._ep.ranks}) > 1
            if crosses and (self.set_parallel_mode or not self.sequence_parallel):
                raise ValueError(
                    f"ep_group has ranks {list(self._ep.ranks)}, several of which are in tp_group and would bring the "
                    "same tokens. That needs sequence_parallel=True and set_parallel_mode=False. Or take the group "
                    "from init_distributed(ep=...)."
                )
            slots = self._projections[0].slots
            linears(self._ep).enrol(slots.index, f"{slots.label}, of {self.num_experts} experts")

    def _sharding(self, name: str) -> Sharding:
        sharding = super()._sharding(name)
        return sharding._replace(dim=sharding.dim + 1)

    def forward(
        self,
        inp: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        is_first_microbatch: bool | None = None,
        *,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The routes are [..., top_k], for an input of [..., hidden_size]. One that names no expert adds nothing."""
        check_routes(inp, top_k_index, top_k_weights)
        if self.use_bias:
            like = inp.to(compute_dtype(self, inp, self.fc1_weight, self.hidden_size))
            group = None if self._ep is None else self._ep.handle
            residual = plus_bias(residual, like, top_k_index, top_k_weights, self.fc2_bias, group)
        if self._projections[0].mode is None:
            return self._mix(inp, top_k_index, top_k_weights, residual, is_first_microbatch)
        out = self._mix_split(inp, top_k_index, top_k_weights, is_first_microbatch)
        return out if residual is None else out + residual

    @_torch.disable_dynamo
    def _mix_split(self, x: Tensor, index: Tensor, weights: Tensor, first: bool | None) -> Tensor:
        """Each tensor-parallel rank takes all their tokens through its share of every expert."""
        self._require_tp_group()
        group, routes = self._tp.handle, (*x.shape[:-1], index.shape[-1])  # type: ignore[union-attr]
        x = x.to(compute_dtype(self, x, self.fc1_weight, self.hidden_size))
        if not self.sequence_parallel:
            x, weights = collectives.shared(x, group), collectives.shared(weights, group)
            return collectives.summed(self._mix(x, index, weights, None, first), group)
        shares = Shares.compared(x.shape[0], group)
        given = x, index.reshape(routes), weights.reshape(routes)
        x, index, weights = (collectives.gathered(shares.padded(each, False), group) for each in given)
        return shares.trimmed(collectives.scattered(self._mix(x, index, weights, None, first), group), False)

    def _mix(self, x: Tensor, index: Tensor, weights: Tensor, addend: Tensor | None, first: bool | None) -> Tensor:
        (fc1, fc2), mode = self._projections, self._mode()
        call = ExpertsCall(
            self.fc1_weight,
            self.fc2_weight,
            self.fc1_bias if self.use_bias else None,
            NAMES.get(self.activation, self._index),
            (fc1.slots.handle, fc2.slots.handle),
            recast=self._is_fsdp_managed_module,
            group=None if self._ep is None else self._ep.handle,
            capacity=self.capacity,
            bypasses=self._bypasses(self._projections, first) if self._is_bypassing(mode) else (),
        )
        return mixture(self, x, index, weights, call, mode, addend, first, fc1.last_run)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.ffn_hidden_size}"
        return f"{sizes}, activation={self.activation!r}, bias={self.use_bias}, ep_size={self.ep_size}"
