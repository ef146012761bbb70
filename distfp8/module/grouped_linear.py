"""GroupedLinear."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8._torch import disable_dynamo
from distfp8.functional.inputs import check_choice, check_sizes
from distfp8.module.arguments import factory_of, refuse_unimplemented
from distfp8.module.projection import InitMethod, Projection, Shape
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.tensor_parallel.config import Overlap


class GroupedLinear(ProjectionLayer):
    """`num_gemms` linears, each for its own run of tokens, such as a rank's experts. They run one after another.

    Linear i has `weight{i}`, `bias{i}` and scales of its own. The layer never communicates, so `sequence_parallel`,
    `parallel_mode` and `ub_*` change nothing, and nor does `use_grouped_tensor`.
    """

    def __init__(
        self,
        num_gemms: int,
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
        device: torch.device | str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size, False, Overlap(), get_rng_state_tracker, rng_tracker_name)
        refuse_unimplemented(
            tp_size=(self.tp_size, 1),
            single_grouped_weight=(single_grouped_weight, False),
            single_grouped_bias=(single_grouped_bias, False),
        )
        check_sizes(num_gemms=num_gemms)
        check_choice("parallel_mode", parallel_mode, ("column", "row", None))
        shape = Shape.of(in_features, out_features, None, None)
        projections = [Projection(f"gemm{i}_", shape, bias, init_method, 1) for i in range(num_gemms)]
        for i, projection in enumerate(projections):
            projection.weights, projection.biases = [f"weight{i}"], [f"bias{i}"]
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.parallel_mode, self.use_bias, self.return_bias = parallel_mode, bias, return_bias
        self.name, self.delay_wgrad_compute = name, delay_wgrad_compute
        self.fuse_wgrad_accumulation, self.save_original_input = fuse_wgrad_accumulation, save_original_input
        self._build(projections, factory_of(params_dtype, device))

    def _blocks(self) -> list[list[Projection]]:
        return [[each] for each in self._projections]

    @disable_dynamo  # each set of empty experts would be a graph of its own
    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: None = None,
        dgrad_out: None = None,
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """`m_splits` counts each linear's tokens, in order. With `return_bias`, gives (the products, the biases)."""
        refuse_unimplemented(out=(out, None), dgrad_out=(dgrad_out, None))
        counts, tokens = m_splits.tolist() if hasattr(m_splits, "tolist") else m_splits, inp.flatten(0, -2)
        whole = isinstance(counts, Sequence) and all(isinstance(each, Integral) for each in counts)
        if not whole or len(counts) != self.num_gemms or min(counts) < 0 or sum(counts) != len(tokens):
            raise ValueError(f"m_splits={counts} must be {self.num_gemms} counts that add up to {len(tokens)} tokens.")
        parts = zip(tokens.split_with_sizes(counts), self._blocks())
        y = torch.cat([self._project(part, is_first_microbatch, block=block) for part, block in parts])
        y = y.unflatten(0, inp.shape[:-1])
        return (y, [each.bias(self).to(y.dtype) for each in self._projections]) if self.return_bias else y

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"
