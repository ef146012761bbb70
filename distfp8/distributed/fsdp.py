"""FP8 for the weights that FSDP2 gathers.

FSDP2 asks each shard's local tensor for two hooks. They are set on the tensor itself, so the parameter stays a plain
DTensor for optimizers and checkpoints, and only the gathered weight is a subclass.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from distfp8 import _torch
from distfp8.kernels.gathered import GatheredWeight
from distfp8.kernels.quantize import amax, quantize
from distfp8.kernels.quantizer import Quantizer
from distfp8.module.arguments import check_model
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.quantization.slots import WEIGHT
from distfp8.quantization.specs import checked_recipe, quantizers_of
from distfp8.recipe import Float8BlockScaling, Recipe


class _Weight:
    """One GEMM's weight. Its `parts`, which are FSDP2's records of the parameters, share a scale."""

    def __init__(self, parts: list[Any], quantizer: Quantizer) -> None:
        self.parts, self.quantizer = parts, quantizer
        # It is written in place on FSDP2's stream. A new one could be freed while the compute stream still reads it.
        with torch.inference_mode(False):
            self.scale_inv = torch.ones((), dtype=torch.float32, device=parts[0].device)

    def cast(self, shard: Tensor, largest: Tensor) -> Tensor:
        made: Any = quantize(shard, self.quantizer._replace(amax=largest)).rowwise
        self.scale_inv.data.copy_(made.scale_inv)  # the backward's gather must not look like a change to autograd
        return made.data.view(torch.uint8)[:, : shard.shape[1]].contiguous()

    def after_gather(self, gathered: tuple[Tensor], shape: torch.Size, dtype: torch.dtype, *, out: Any = None) -> Any:
        if out is not None:  # FSDP2 has refilled the memory that it views
            return None
        payload = gathered[0].view(-1)[: shape.numel()].view(shape)
        return GatheredWeight(payload, self.scale_inv, self.quantizer, dtype), []


class _Gather:
    """The weights of one all-gather. FSDP2 asks for them in order, so the first casts them all, after one all-reduce
    of their amaxes. Nothing is kept from one gather to the next."""

    def __init__(self, weights: list[_Weight], order: list[Any]) -> None:
        self._weights, self._ready = weights, dict[Any, Tensor]()
        self._first = min((part for weight in weights for part in weight.parts), key=order.index)

    @torch.no_grad()
    def before(self, part: Any, mesh: DeviceMesh, shape: torch.Size, _stride: Any, _module: Any, _policy: Any) -> Any:
        if part is self._first:
            shards = [list(map(_torch.padded_shard, weight.parts)) for weight in self._weights]
            amaxes = torch.stack([amax(shard) for parts in shards for shard in parts])
            dist.all_reduce(amaxes, dist.ReduceOp.MAX, mesh.get_group())
            for weight, parts, own in zip(self._weights, shards, amaxes.split([len(parts) for parts in shards])):
                largest = own.amax()
                self._ready.update(zip(weight.parts, (weight.cast(shard, largest) for shard in parts)))
        return (self._ready.pop(part),), shape


def _quantizer(layer: nn.Module, recipe: Recipe | None) -> Quantizer:
    binding = getattr(layer, "_binding", None)
    recipe = checked_recipe(binding.recipe if recipe is None and binding is not None else recipe)
    if isinstance(recipe, Float8BlockScaling):
        raise ValueError("An FP8 all-gather has one scale for each weight, so it cannot serve Float8BlockScaling.")
    if recipe.backward_override == "high_precision":
        raise ValueError("backward_override='high_precision' needs the weights that an FP8 all-gather would round.")
    return quantizers_of(recipe)[WEIGHT]


def _check(name: str, part: Any) -> None:
    shard, (ranks, after_forward) = _torch.local(_torch.sharded_parameter(part)), _torch.shard_counts(part)
    if _torch.gathered_parameter(part) is not None or hasattr(shard, "fsdp_pre_all_gather"):
        raise ValueError(f"{name} has been gathered or has hooks. Call enable_fp8_all_gather once, before any forward.")
    if _torch.is_offloaded(part):
        raise ValueError(f"{name} has a CPUOffloadPolicy, which an FP8 all-gather does not support. Use one of them.")
    if after_forward != ranks:
        raise ValueError(f"{name} has reshard_after_forward={after_forward}. FP8 needs True or False.")


def _weights(
    gemms: Sequence[Sequence[Any]], names: dict[Any, str], records: list[Any], quantizer_of: Callable[[Any], Quantizer]
) -> Iterator[_Weight]:
    """A tied weight is left out, since its other holder may need every bit. So are experts, which have a scale each."""
    found = {_torch.owner_and_name(each): each for each in records}
    owners = {module for module, _ in found}
    for layers in (each for each in gemms if each[0] in owners):
        for projections in zip(*(layer._projections for layer in layers)):
            places = [(layer, name) for layer, each in zip(layers, projections) for name in each.weights]
            parts: list[Any] = list(map(found.get, places))
            if projections[0].storage is not None or any(p is None or _torch.other_owners(p) for p in parts):
                continue
            if _torch.sharded_parameter(parts[0]).dim() != 2:
                continue
            for (layer, name), part in zip(places, parts):
                _check(f"{names[layer]}.{name}".lstrip("."), part)
            quantizer = quantizer_of(layers[0])
            if _torch.shard_counts(parts[0])[0] > 1:
                yield _Weight(parts, quantizer)


def gather_in_fp8(
    model: nn.Module, gemms: Sequence[Sequence[Any]], quantizer_of: Callable[[Any], Quantizer]
) -> dict[nn.Module, Any]:
    """The layers of each of `gemms` share a scale. Returns a record of FSDP2's for each layer that is so gathered."""
    names, hooked = {module: name for name, module in model.named_modules()}, {}
    gathers = map(_torch.records_of, _torch.fsdp_groups(model))
    for records, weights in [(records, list(_weights(gemms, names, records, quantizer_of))) for records in gathers]:
        if weights:
            gather = _Gather(weights, records)
            for weight in weights:
                for part in weight.parts:
                    _torch.hook_all_gather(part, partial(gather.before, part), weight.after_gather)
                    hooked[_torch.owner_and_name(part)[0]] = part
    return hooked


class _Unrounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gathered: Tensor, record: Any) -> Tensor:
        shard, mesh = _torch.padded_shard(record), _torch.mesh_of(record)
        whole = shard.new_empty(mesh.size(-1) * len(shard), *shard.shape[1:])
        dist.all_gather_into_tensor(whole, shard, mesh.get_group(mesh.ndim - 1))
        return whole[: len(gathered)]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def unrounded(record: Any) -> Tensor:
    """Collective. A weight that is now gathered in FP8, with every bit. Its gradient goes where that one's would."""
    gathered: Any = _torch.gathered_parameter(record)
    if not isinstance(gathered, DTensor):
        return _Unrounded.apply(gathered, record)
    own, layout = _Unrounded.apply(gathered.to_local(), record), (gathered.device_mesh, gathered.placements)
    return DTensor.from_local(own, *layout, shape=gathered.shape, stride=gathered.stride())


def enable_fp8_all_gather(
    model: nn.Module, recipe: Recipe | None = None, *, filter: Callable[[nn.Module, str], bool] | None = None
) -> None:
    """Have FSDP2 gather in FP8 the GEMM weights of each of our layers for which `filter(module, name)` holds.

    Call it after `fully_shard` and before the first forward. `recipe` is the one that the layers will run under: by
    default a converted layer's own, or else `Float8CurrentScaling()`. A gathered weight is scaled by its present amax,
    even under delayed scaling.
    """
    check_model("enable_fp8_all_gather", model, filter, "gather in FP8")
    ours = {module: name for name, module in model.named_modules() if isinstance(module, ProjectionLayer)}
    layers = [[layer] for layer, name in ours.items() if filter is None or filter(layer, name)]
    if not _torch.fsdp_groups(model) or not layers:
        lack = "no module under FSDP2. Call fully_shard" if layers else "no layer of ours to gather. Call convert"
        raise ValueError(f"{_torch.class_name(model)} has {lack} first.")
    gather_in_fp8(model, layers, partial(_quantizer, recipe=recipe))
