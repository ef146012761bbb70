"""GroupedLinear."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8 import _torch
from distfp8.functional.grouped import Counts, GroupedCall, check_alike, grouped
from distfp8.functional.inputs import check_choice, check_sizes
from distfp8.module.arguments import factory_of, refuse_unimplemented
from distfp8.module.foreign_state import merged_scaling_states
from distfp8.module.projection import InitMethod, Projection, Shape, check_frozen, found_in, laid_out_as
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.quantization.stack import Mode
from distfp8.tensor_parallel.config import Overlap


def _holder(gemm: Projection, i: int, has_bias: bool) -> Projection:
    """Of one linear's parameters. Its scaling state and its queue are the `gemm`'s own."""
    holder = copy.copy(gemm)
    holder.weights, holder.biases, holder.has_bias = [f"weight{i}"], [f"bias{i}"], has_bias
    holder.name, holder.scales = f"gemm{i}_", f"gemm{i}_{gemm.scales}"
    return holder


class _SingleWeight(Projection):
    """All the linears' weights as one parameter. It leaves the biases to the layer."""

    def register(self, layer: Any, **factory: Any) -> None:
        if self.storage is not None:
            raise NotImplementedError("quantized_model_init needs single_grouped_weight=False.")
        layer.weight = nn.Parameter(torch.empty(layer.num_gemms, self.out_features, self.in_features, **factory))
        vars(layer).update(dict.fromkeys(self.state_keys))
        self.biases = []

    def reset(self, layer: Any, rank: int) -> None:
        values = torch.empty(layer.weight.shape, dtype=layer.weight.dtype, device=layer.weight.device)
        for matrix in values:
            matrix.copy_(self.drawn(values, 1, rank)[0])
        layer.weight.copy_(laid_out_as(layer.weight, values))
        self.slots.restart()


def _names(kind: str, count: int, single: bool) -> list[str]:
    return [kind] if single else [f"{kind}{i}" for i in range(count)]


class GroupedLinear(ProjectionLayer):
    """`num_gemms` linears, each for its own run of tokens, such as a rank's experts. They run as one GEMM.

    Linear i has `weight{i}` and `bias{i}`, or with `single_grouped_*` its part of `weight` or `bias`. Each weight has a
    scale of its own, and all tokens share one. With `use_grouped_tensor`, the last tokens may belong to no linear. The
    layer never communicates, so `sequence_parallel`, `parallel_mode` and `ub_*` change nothing.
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
        refuse_unimplemented(tp_size=(self.tp_size, 1))
        check_sizes(num_gemms=num_gemms)
        check_choice("parallel_mode", parallel_mode, ("column", "row", None))
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.parallel_mode, self.use_bias, self.return_bias = parallel_mode, bias, return_bias
        self.name, self.delay_wgrad_compute = name, delay_wgrad_compute
        self.fuse_wgrad_accumulation, self.save_original_input = fuse_wgrad_accumulation, save_original_input
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias
        self.use_grouped_tensor = bool(use_grouped_tensor)
        shape, factory = Shape.of(in_features, out_features, None, None), factory_of(params_dtype, device)
        self._gemm = gemm = (_SingleWeight if single_grouped_weight else Projection)("", shape, False, init_method, 1)
        gemm.weights = _names("weight", num_gemms, single_grouped_weight)
        self._biases = _names("bias", num_gemms, single_grouped_bias and bias)
        held = bias and not (single_grouped_weight or single_grouped_bias)
        self._projections = [gemm] if single_grouped_weight else [_holder(gemm, i, held) for i in range(num_gemms)]
        for projection in self._projections:
            projection.register(self, **factory)
        sizes = (num_gemms, out_features) if single_grouped_bias else (out_features,)
        for each in self._biases if bias and not held else ():
            self.register_parameter(each, nn.Parameter(torch.empty(sizes, **factory)))
        self._initialise()

    def _gemms(self) -> list[Projection]:
        return [self._gemm]

    def _draw(self) -> None:
        super()._draw()
        for bias in found_in(self, self._biases) if self.use_bias else ():
            bias.zero_()

    def forward(
        self,
        inp: Tensor,
        m_splits: Counts,
        is_first_microbatch: bool | None = None,
        out: None = None,
        dgrad_out: None = None,
    ) -> Tensor | tuple[Tensor, Tensor | list[Tensor]]:
        """`m_splits` counts each linear's tokens, in order. With `return_bias`, gives (the products, the biases)."""
        refuse_unimplemented(out=(out, None), dgrad_out=(dgrad_out, None))
        mode = self._mode()
        y = (_eagerly if self._is_bypassing(mode) else _multiply)(self, inp, m_splits, mode, is_first_microbatch)
        if not self.return_bias:
            return y
        if not self.use_bias:
            return y, [y.new_empty(0)] * self.num_gemms
        biases = [each if each.dtype == y.dtype else each.to(y.dtype) for each in found_in(self, self._biases)]
        return y, biases[0] if self.single_grouped_bias else biases

    def _of_each_gemm(self, states: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        return [merged_scaling_states(states)] if len(states) == self.num_gemms else states

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The parameters may have been saved in the other form."""
        for kind, single in (("weight", self.single_grouped_weight), ("bias", self.single_grouped_bias)):
            key, apart = prefix + kind, _names(prefix + kind, self.num_gemms, False)
            if single and key not in state_dict and all(each in state_dict for each in apart):
                state_dict[key] = torch.stack([state_dict.pop(each) for each in apart])
            elif not single and key in state_dict and state_dict[key].shape[:1] == (self.num_gemms,):
                state_dict.update(zip(apart, state_dict.pop(key).unbind()))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"


def _multiply(layer: GroupedLinear, x: Tensor, counts: Counts, mode: Mode, first_microbatch: bool | None) -> Tensor:
    gemm, bias, scale_inv = layer._gemm, None, None
    weights = found_in(layer, gemm.weights)
    check_alike("weight", weights, 2)
    if layer.use_bias and not layer.return_bias:
        biases = found_in(layer, layer._biases)
        bias = biases[0] if layer.single_grouped_bias else torch.stack(biases)
    if gemm.storage is not None:
        check_frozen("A weight of this GroupedLinear", weights)
        scale_inv = torch.stack([getattr(layer, each.scales) for each in layer._projections])
    call = GroupedCall(
        weights,
        bias,
        gemm.slots.handle,
        spare_rows=layer.use_grouped_tensor,
        scale_inv=scale_inv,
        recast=layer._is_fsdp_managed_module,
        saves_input=layer.save_original_input,
        bypasses=layer._bypasses([gemm], first_microbatch) if layer._is_bypassing(mode) else (),
    )
    return grouped(layer, x, counts, call, mode, first_microbatch, gemm.last_run, "m_splits")


_eagerly = _torch.disable_dynamo(_multiply)  # a compiled backward could not look up a trainer's buffers
