"""The weight, bias and scaling state of one GEMM."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import distribute_tensor

from distfp8._torch import class_name, even_in_a_checkpoint
from distfp8.functional.inputs import check_choice, check_sizes
from distfp8.functional.reports import LastRun
from distfp8.kernels import native
from distfp8.kernels.gemm import plain_kernel
from distfp8.kernels.matrix import E4M3
from distfp8.module.arguments import divide
from distfp8.module.base import Layer
from distfp8.quantization.slots import STATE_KEYS, ScalingState
from distfp8.quantization.stored import InitialValue, active_storage, watch_frozen
from distfp8.tensor_parallel.wgrad_queue import WgradQueue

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
        return Shape(in_features, _parts(split, out_features), mode)


def _parts(split: Any, out_features: int) -> dict[str, tuple[int, ...]]:
    names = list(split) if isinstance(split, Collection) and not isinstance(split, str) else []
    if not names or not all(isinstance(name, str) and name.rstrip("_") and "." not in name for name in names):
        raise ValueError(f"parameters_split={split!r} must be names without dots, or a dict from such names to sizes.")
    sizes = list(split.values()) if isinstance(split, Mapping) else [out_features // len(names)] * len(names)
    if not all(hasattr(size, "__index__") and size > 0 for size in sizes) or sum(sizes) != out_features:
        raise ValueError(f"parameters_split={split!r} must name parts that add up to out_features={out_features}.")
    parts: dict[str, tuple[int, ...]] = {name.rstrip("_") + "_": (int(size),) for name, size in zip(names, sizes)}
    if len(parts) < len(names):
        raise ValueError(f"parameters_split={split!r} has one name twice. Trailing underscores do not count.")
    return parts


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
        self.slots = ScalingState(f"The linear from {shape.in_features} to {self.out_features * ways} features")
        # torch.distributed.checkpoint.state_dict looks up each key of a state dict as an attribute.
        self.state_keys = [self.prefix + key for key in STATE_KEYS]
        self.storage, self.scales = active_storage(), f"{name}weight_scale_inv"
        self.wgrad_queue, self.last_run = WgradQueue(), LastRun()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a layer has not run."""
        vars(self).update(state, last_run=LastRun())

    def register(self, layer: Layer, **factory: Any) -> None:
        self.initial_dtype, stored = factory["dtype"] or torch.get_default_dtype(), self.storage is not None
        if self.storage is not None:
            scales = self.storage.empty_scales(self.out_features, self.in_features, factory["device"])
            layer.register_buffer(self.scales, scales)
            watch_frozen(layer)
        for weight, bias, rows in zip(self.weights, self.biases, self.rows):
            if weight in layer._parameters:
                raise ValueError(f"parameters_split names a part {weight}, which the layer has already. Rename it.")
            data = torch.empty(rows, self.in_features, **(factory | {"dtype": E4M3} if stored else factory))
            layer.register_parameter(weight, nn.Parameter(data, requires_grad=not stored))
            if self.has_bias:
                layer.register_parameter(bias, nn.Parameter(torch.empty(rows, **factory)))
            else:
                setattr(layer, bias, torch.empty(0, **factory))
        if self.mode is not None:
            layer.sharded_parameters.update(self.weights, self.biases * (self.has_bias and self.mode == "column"))
        vars(layer).update(dict.fromkeys(self.state_keys))

    def tags(self, layer: Layer) -> dict[str, dict[str, Any]]:
        """By parameter, the attributes that Megatron-style trainers read."""
        tags = {}
        for name in self.weights + self.biases * self.has_bias:
            sharded = name in layer.sharded_parameters
            dim = int(self.mode == "row") if sharded else -1
            tags[name] = {"tensor_model_parallel": sharded, "partition_dim": dim, "partition_stride": 1}
        return tags

    def follow(self, layer: Layer, weights: list[Tensor]) -> None:
        """Take the sizes of weights that may have been replaced, as when a tied embedding gets more words."""
        rows, columns = [weight.shape[0] for weight in weights], weights[0].shape[-1]
        if rows == self.rows and columns == self.in_features:
            return
        tied_down = self.name or self.storage is not None or self.mode is not None or weights[0].dim() != 2
        biases = [layer._parameters.get(name.removesuffix("weight") + "bias") for name in self.weights]
        sizes = [*zip(biases, rows), (layer._parameters.get("layer_norm_weight"), columns)]
        if tied_down or any([vector is not None and vector.shape != (size,) for vector, size in sizes]):
            raise ValueError(
                f"The weight of this {class_name(layer)} has become {[sum(rows), *weights[0].shape[1:]]}, but was "
                f"{[self.out_features, self.in_features]}. Its bias and norm must change with it, and one that is "
                "sharded, stored in FP8 or part of an MLP cannot change at all. Build a new layer."
            )
        even_in_a_checkpoint(self._resize, layer, rows, columns)

    def _resize(self, layer: Layer, rows: list[int], columns: int) -> None:
        self.rows, self.in_features, self.out_features = rows, columns, sum(rows)
        self.shape = Shape(columns, {part: (size,) for part, size in zip(self.shape.sections, rows)}, self.shape.mode)
        layer.in_features, layer.out_features = columns, sum(rows)  # type: ignore[assignment]

    def reset(self, layer: Layer, rank: int) -> None:
        self.follow(layer, weights := [getattr(layer, name) for name in self.weights])
        parts = self.drawn(weights[0], layer.tp_size, rank)
        for weight, part in zip(weights, parts if self.storage is None else self._stored(layer, parts)):
            weight.copy_(laid_out_as(weight, part))
        self.slots.restart()
        for name in self.biases:
            getattr(layer, name).zero_()

    def drawn(self, like: Tensor, ranks: int, rank: int) -> list[Tensor]:
        """Draw the whole weight and keep this rank's parts, so that one seed gives one model under any layout."""
        sections = list(self.shape.sections.values())
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        whole = torch.empty(sum(map(sum, sections)), self.shape.in_features, dtype=dtype, device=like.device)
        if self.init_method is None:
            whole.normal_(0, 0.023)
        else:
            self.init_method(whole)
        parts = []
        for sizes, part in zip(sections, whole.split([sum(sizes) for sizes in sections])):
            if self.mode == "column":
                part = torch.cat([section.chunk(ranks)[rank] for section in part.split(sizes)])
            parts.append(part.chunk(ranks, dim=1)[rank] if self.mode == "row" else part)
        return parts

    def _stored(self, layer: Layer, parts: list[Tensor]) -> Sequence[Tensor]:
        """The parts in FP8. Their scales go to the layer."""
        assert self.storage is not None
        whole = torch.cat(parts).to(self.initial_dtype)
        if self.storage.keeps_initial_values and not whole.is_meta:
            for name, part in zip(self.weights, whole.split(self.rows)):
                InitialValue(getattr(layer, name), part)
        data, scales = self.storage.quantized(whole)
        getattr(layer, self.scales).copy_(scales)
        return data.split(self.rows)

    def parameters(self, layer: Layer, biased: bool) -> tuple[tuple[Tensor, ...], Tensor | None, tuple[Tensor, ...]]:
        """The weight's parts, its scales if it is stored in FP8, and the biases."""
        weights, biases = (
            found_in(layer, self.weights),
            found_in(layer, self.biases) if biased and self.has_bias else (),
        )
        for weight, rows in zip(weights, self.rows):
            if weight.shape != (rows, self.in_features):
                self.follow(layer, list(weights))
        if self.storage is None:
            return weights, None, biases
        check_frozen(self.weights[0], weights)
        return weights, getattr(layer, self.scales), biases

    def bias(self, layer: Layer) -> Tensor:
        """Empty if there is none, and then on the weight's device, wherever a loader has put that."""
        parts = found_in(layer, self.biases)
        bias = torch.cat(parts) if len(parts) > 1 else parts[0]
        return bias if self.has_bias else torch.empty_like(bias, device=getattr(layer, self.weights[0]).device)


def check_frozen(name: str, weights: Sequence[Tensor]) -> None:
    if any([weight.requires_grad for weight in weights]):
        raise ValueError(
            f"{name} was built under quantized_model_init, so it cannot be trained. Freeze it again, "
            "or load the state dict into a layer that was built outside."
        )


def fp8_kernels(weight: Tensor) -> str:
    casts = "distfp8's quantizer" if native.runs_kernels(weight) else "PyTorch reference"
    return f"in FP8: casts by {casts}, plain GEMMs by {plain_kernel(weight)}"


def found_in(layer: Layer, names: list[str]) -> tuple[Tensor, ...]:
    held: Any = layer._parameters  # where `getattr` ends up, a microsecond later
    return tuple([held[name] if name in held else getattr(layer, name) for name in names])


def laid_out_as(weight: Any, values: Tensor) -> Tensor:
    """Under FSDP2 a weight is a DTensor. Each rank cuts its part from what it drew, without communication."""
    if not hasattr(weight, "device_mesh"):
        return values
    return distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)
