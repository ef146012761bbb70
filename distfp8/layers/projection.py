"""The weight, bias and scaling state of one GEMM, and the base of the layers that have some."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8.blocks.chain import Link, run_chain
from distfp8.layers.arguments import check_choice, check_sizes, default_device, divide
from distfp8.layers.base import Layer
from distfp8.layers.inputs import compute_dtype
from distfp8.scaling.autocast import active_mode
from distfp8.scaling.slots import LinearSlots
from distfp8.tensor_parallel.linear import LinearStep, Overlap, Parallel

InitMethod = Callable[[Tensor], Any]


class Sections(NamedTuple):
    """A `parameters_split` that keeps one parameter, whose parts are only sharded apart."""

    sizes: tuple[int, ...]


Split = Sequence[str] | Mapping[str, int] | Sections | None


class Shape(NamedTuple):
    """A whole weight. Its rows come in sections, such as gate and up, and a column layer shards each by itself."""

    in_features: int
    sections: dict[str, tuple[int, ...]]  # by the prefix of the parameter that holds them
    mode: str | None

    @staticmethod
    def of(in_features: int, out_features: int, mode: str | None, split: Split) -> "Shape":
        check_sizes(in_features=in_features, out_features=out_features)
        check_choice("parallel_mode", mode, ("column", "row", None))
        if split is None or isinstance(split, Sections):
            return Shape(in_features, {"": (out_features,) if split is None else split.sizes}, mode)
        sizes = dict(split) if isinstance(split, Mapping) else {name: out_features // len(split) for name in split}
        if isinstance(split, str) or sum(sizes.values()) != out_features or min(sizes.values()) < 1:
            raise ValueError(f"parameters_split={split!r} must name parts that add up to out_features={out_features}.")
        return Shape(in_features, {name.rstrip("_") + "_": (size,) for name, size in sizes.items()}, mode)


class Projection:
    """Registers its parameters on a layer, under Transformer Engine's names."""

    def __init__(self, name: str, shape: Shape, bias: bool, init_method: InitMethod | None, tp_size: int) -> None:
        self.name = name
        self.prefix, self.shape, self.has_bias, self.init_method = name + "fp8_", shape, bias, init_method
        self.mode = shape.mode if tp_size > 1 else None
        self.in_features = divide("in_features", shape.in_features, tp_size if self.mode == "row" else 1)
        ways = tp_size if self.mode == "column" else 1
        self.rows = [sum(divide("out_features", size, ways) for size in sizes) for sizes in shape.sections.values()]
        self.out_features = sum(self.rows)
        self.weights = [f"{name}{part}weight" for part in shape.sections]
        self.biases = [f"{name}{part}bias" for part in shape.sections]
        self.slots = LinearSlots(f"The linear from {shape.in_features} to {self.out_features * ways} features")

    def register(self, layer: Layer, **factory: Any) -> None:
        for weight, bias, rows in zip(self.weights, self.biases, self.rows):
            layer.register_parameter(weight, nn.Parameter(torch.empty(rows, self.in_features, **factory)))
            _tag(layer, weight, self.mode is not None, dim=int(self.mode == "row"))
            if self.has_bias:
                layer.register_parameter(bias, nn.Parameter(torch.empty(rows, **factory)))
                _tag(layer, bias, self.mode == "column", dim=0)
            else:
                setattr(layer, bias, torch.empty(0, **factory))

    def reset(self, layer: Layer, rank: int) -> None:
        """Draw the whole weight and keep this rank's part, so that one seed gives one model under any layout."""
        weights, sections = [getattr(layer, name) for name in self.weights], list(self.shape.sections.values())
        dtype = torch.promote_types(weights[0].dtype, torch.float32)
        whole = weights[0].new_empty(sum(map(sum, sections)), self.shape.in_features, dtype=dtype)
        if self.init_method is None:
            whole.normal_(0, 0.023)
        else:
            self.init_method(whole)
        for weight, sizes, part in zip(weights, sections, whole.split([sum(sizes) for sizes in sections])):
            if self.mode == "column":
                part = torch.cat([section.chunk(layer.tp_size)[rank] for section in part.split(sizes)])
            weight.copy_(part.chunk(layer.tp_size, dim=1)[rank] if self.mode == "row" else part)
        for name in self.biases:
            getattr(layer, name).zero_()

    def weight(self, layer: Layer) -> Tensor:
        return _joined(layer, self.weights)

    def bias(self, layer: Layer) -> Tensor:
        return _joined(layer, self.biases)


def _joined(layer: Layer, names: list[str]) -> Tensor:
    return getattr(layer, names[0]) if len(names) == 1 else torch.cat([getattr(layer, name) for name in names])


def _tag(layer: Layer, name: str, sharded: bool, dim: int) -> None:
    """The attributes that Megatron-style trainers read. Ours asks the layer, since copying a parameter drops them."""
    tags = {"tensor_model_parallel": sharded, "partition_dim": dim if sharded else -1, "partition_stride": 1}
    vars(getattr(layer, name)).update(tags)
    if sharded:
        layer.sharded_parameters.add(name)


class ProjectionLayer(Layer):
    """A layer that runs as one chain, through one or more projections."""

    ub_name: str | None = None

    def __init__(
        self,
        tp_group: dist.ProcessGroup | None,
        tp_size: int,
        sequence_parallel: bool,
        overlap: Overlap,
        get_rng_state_tracker: Callable[[], Any] | None,
        rng_tracker_name: str | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size)
        self.sequence_parallel = bool(sequence_parallel) if self.tp_size > 1 else None
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._overlap = overlap
        self._projections: list[Projection] = []

    @staticmethod
    def _factory(params_dtype: torch.dtype | None, device: torch.device | str | None) -> dict[str, Any]:
        check_choice("params_dtype", params_dtype, (None, torch.float32, torch.bfloat16, torch.float16, torch.float64))
        return {"dtype": params_dtype, "device": default_device(device)}

    def _build(self, projections: list[Projection], factory: dict[str, Any]) -> None:
        self._projections = projections
        for projection in projections:
            projection.register(self, **factory)
        for name, parameter in self.named_parameters():
            if name not in self.sharded_parameters and self.tp_size > 1:
                vars(parameter)["sequence_parallel"] = self.sequence_parallel
        self._groups_changed()
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        tracker = self.get_rng_state_tracker
        names = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
        with nullcontext() if tracker is None else tracker().fork(*names):
            for projection in self._projections:
                projection.reset(self, self._tp_rank())

    def _tp_rank(self) -> int:
        """Until the group is set, assume the usual one of consecutive ranks. Any distinct ranks would serve."""
        if self._tp is not None:
            return self._tp.rank
        return dist.get_rank() % self.tp_size if dist.is_initialized() else 0

    def _groups_changed(self) -> None:
        for projection in self._projections:
            groups = self._workspaces(projection.mode is not None or bool(self.sequence_parallel))
            projection.slots.reduce_over(tuple(group.handle for group in groups))

    def _project(self, inp: Tensor, before: list[Link], between: list[Link], add_bias: bool) -> Tensor:
        """`before`, then the projections with `between` after the first. `add_bias` concerns the last one."""
        first, last = self._projections[0], self._projections[-1]
        mode, parameters = active_mode(self), [(p, p.weight(self)) for p in self._projections]
        dtype, leading = compute_dtype(self, inp, parameters[0][1], first.in_features), self._leading_shape(inp)
        trains, links = mode.checkpointed or torch.is_grad_enabled(), []
        for projection, weight in parameters:
            shape, parallel = (projection.out_features, projection.in_features), self._parallel(projection)
            step = LinearStep(dtype, mode.precision, projection.slots.handle, trains, parallel, shape, weight.dtype)
            biased = projection.has_bias and (add_bias or projection is not last)
            links.append(Link(step, weight, projection.bias(self) if biased else None))
        out = run_chain(inp.to(dtype).reshape(-1, first.in_features), [*before, links[0], *between, *links[1:]])
        return out.view(*leading, last.out_features)

    def _parallel(self, projection: Projection) -> Parallel | None:
        if projection.mode is None:
            return None
        self._require_tp_group()
        assert self._tp is not None
        name = projection.name.rstrip("_") or self.ub_name or ""
        return Parallel(projection.mode == "column", bool(self.sequence_parallel), self._tp.handle, self._overlap, name)

    def _leading_shape(self, inp: Tensor) -> tuple[int, ...]:
        """Sequence parallelism splits dimension 0."""
        first, last = self._projections[0].mode, self._projections[-1].mode
        if not self.sequence_parallel or first is None:
            return tuple(inp.shape[:-1])
        if inp.dim() < 2 or (first == "row" and inp.shape[0] % self.tp_size):
            raise ValueError(
                f"sequence_parallel=True splits dimension 0 among {self.tp_size} ranks, "
                f"which an input of shape {list(inp.shape)} does not allow."
            )
        whole = inp.shape[0] * self.tp_size if first == "column" else inp.shape[0]
        return (whole // self.tp_size if last == "row" else whole, *inp.shape[1:-1])

    def _shard(self) -> list[int]:
        return [self._tp_rank(), self.tp_size] if self.sharded_parameters else [0, 1]

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.sharded_parameters:
            destination[prefix + "tp_shard"] = torch.tensor(self._shard(), device="cpu")
        for projection in self._projections:
            destination.update(projection.slots.state_dict(prefix + projection.prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.pop(prefix + "tp_shard", None)
        if saved is not None and saved.tolist() != self._shard():
            raise ValueError(
                f"{prefix}tp_shard says that these weights are those of [tensor-parallel rank, ranks] = "
                f"{saved.tolist()}, but this layer is {self._shard()}. Each rank must load what it saved."
            )
        for projection in self._projections:
            # Scales that were fitted to other weights would be stale.
            replaced = prefix + projection.weights[0] in state_dict
            projection.slots.load_state_dict(state_dict, prefix + projection.prefix, reset_if_absent=replaced)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
