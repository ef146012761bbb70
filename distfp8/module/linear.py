"""Linear and LayerNormLinear."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.module.arguments import check_all_reduce, factory_of, refuse_unimplemented
from distfp8.module.norm import NormedLayer
from distfp8.module.projection import InitMethod, Projection, Shape, Split
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.tensor_parallel.config import Overlap


class Linear(ProjectionLayer):
    """y = x @ weight.T + bias, in FP8 inside `autocast`.

    Feature counts are the whole model's; the attributes of the same names are this rank's. "column" shards the
    output features and "row" the input features. With `sequence_parallel`, a column layer takes, and a row layer
    gives, this rank's part of dimension 0.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: Split = None,
        device: torch.device | str | None = None,
        ub_overlap_ag: bool | None = None,
        ub_overlap_rs: bool | None = None,
        ub_overlap_rs_dgrad: bool | None = None,
        ub_bulk_dgrad: bool | None = None,
        ub_bulk_wgrad: bool | None = None,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        check_all_reduce(symmetric_ar_type)
        overlap = Overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad)
        super().__init__(tp_group, tp_size, sequence_parallel, overlap, get_rng_state_tracker, rng_tracker_name)
        shape = Shape.of(in_features, out_features, parallel_mode, parameters_split)
        projection = Projection("", shape, bias, init_method, self.tp_size)
        self.in_features, self.out_features = projection.in_features, projection.out_features
        self.parallel_mode, self.use_bias, self.return_bias = parallel_mode, bias, return_bias
        self.name, self.ub_name, self.delay_wgrad_compute = name, ub_name, delay_wgrad_compute
        self.fuse_wgrad_accumulation, self.save_original_input = fuse_wgrad_accumulation, save_original_input
        self._build([projection], factory_of(params_dtype, device))

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `return_bias`, gives (x @ weight.T, bias).

        `is_first_microbatch=True` keeps the weight's FP8 form, False uses that again, and None casts it anew.
        """
        if fp8_output or fp8_grad:
            refuse_unimplemented(fp8_output=(fp8_output, False), fp8_grad=(fp8_grad, False))
        out = self._project(inp, is_first_microbatch)
        return (out, self._projections[0].bias(self).to(out.dtype)) if self.return_bias else out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.use_bias}, parallel_mode={self.parallel_mode}"


class LayerNormLinear(NormedLayer):
    """LayerNorm or RMSNorm, then `Linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: torch.device | str | None = None,
        ub_overlap_ag: bool | None = None,
        ub_overlap_rs: bool | None = None,
        ub_overlap_rs_dgrad: bool | None = None,
        ub_bulk_wgrad: bool | None = None,
        ub_bulk_dgrad: bool | None = None,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
    ) -> None:
        check_all_reduce(symmetric_ar_type)
        overlap = Overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad)
        super().__init__(tp_group, tp_size, sequence_parallel, overlap, get_rng_state_tracker)
        if parallel_mode == "row" and self.tp_size > 1:
            raise ValueError("parallel_mode='row' would split the features that the norm spans. Use 'column' or None.")
        shape = Shape.of(in_features, out_features, parallel_mode, parameters_split)
        projection = Projection("", shape, bias, init_method, self.tp_size)
        self.in_features, self.out_features = projection.in_features, projection.out_features
        self.parallel_mode, self.use_bias, self.return_bias = parallel_mode, bias, return_bias
        self.return_layernorm_output, self.name, self.ub_name = return_layernorm_output, name, ub_name
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.fuse_wgrad_accumulation, self.delay_wgrad_compute = fuse_wgrad_accumulation, delay_wgrad_compute
        factory = factory_of(params_dtype, device)
        self._add_norm(in_features, normalization, eps, zero_centered_gamma, **factory)
        self._build([projection], factory)

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Tensor | tuple[Tensor, ...]:
        refuse_unimplemented(fp8_output=(fp8_output, False), fp8_grad=(fp8_grad, False))
        return self._norm_and_project(inp, is_first_microbatch)
