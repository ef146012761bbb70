"""LayerNormMLP."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.functional.inputs import activation_index, check_sizes
from distfp8.kernels.activation import NAMES, is_gated
from distfp8.module.arguments import check_all_reduce, divide, factory_of
from distfp8.module.norm import NormedLayer
from distfp8.module.projection import InitMethod, Projection, Shape
from distfp8.tensor_parallel.config import Overlap


class LayerNormMLP(NormedLayer):
    """fc2(activation(fc1(norm(x)))). With `set_parallel_mode`, fc1 is a column layer and fc2 a row layer.

    Under a gated activation, each rank's `fc1_weight` is its gate rows, then its up rows. With `checkpoint` the
    layer saves only its input, and the backward runs fc1 again.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: dict[str, Any] | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: torch.device | str | None = None,
        ub_overlap_ag: bool | None = None,
        name: str | None = None,
        ub_overlap_rs: bool | None = None,
        ub_overlap_rs_dgrad: bool | None = None,
        ub_bulk_dgrad: bool | None = None,
        ub_bulk_wgrad: bool | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
    ) -> None:
        check_all_reduce(symmetric_ar_type)
        overlap = Overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad)
        super().__init__(tp_group, tp_size, sequence_parallel, overlap, get_rng_state_tracker)
        check_sizes(hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size)
        self._index = activation_index(activation, activation_params)
        divide("ffn_hidden_size", ffn_hidden_size, self.tp_size if set_parallel_mode else 1)
        self.activation, self.set_parallel_mode, self.name = activation, set_parallel_mode, name
        self.use_bias, self.return_bias, self.return_layernorm_output = bias, return_bias, return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.fuse_wgrad_accumulation, self.delay_wgrad_compute = fuse_wgrad_accumulation, delay_wgrad_compute
        self.activation_params, self.checkpoint = activation_params and dict(activation_params), checkpoint
        factory = factory_of(params_dtype, device)
        self._add_norm(hidden_size, normalization, eps, zero_centered_gamma, **factory)
        sections = (ffn_hidden_size,) * (2 if is_gated(self._index) else 1)
        up = Shape(hidden_size, {"": sections}, "column" if set_parallel_mode else None)
        down = Shape(ffn_hidden_size, {"": (hidden_size,)}, "row" if set_parallel_mode else None)
        fc1 = Projection("fc1_", up, bias, init_method, self.tp_size)
        self._build([fc1, Projection("fc2_", down, bias, output_layer_init_method, self.tp_size)], factory)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._index = activation_index(self.activation, vars(self).get("activation_params"))  # it is this process's own

    @property
    def _activation(self) -> int:  # type: ignore[override]
        return NAMES.get(self.activation, self._index)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Tensor | tuple[Tensor, ...]:
        return self._norm_and_project(inp, is_first_microbatch)
