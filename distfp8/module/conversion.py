"""FP8 for a model that was written with nn.Linear, or with transformers' experts."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8._torch import class_name, register_load_hook
from distfp8.module.arguments import check_model
from distfp8.module.bound import Bound
from distfp8.module.converted import Converted, obstacle
from distfp8.module.converted_experts import GEMMS, ConvertedExperts, experts_obstacle, is_experts
from distfp8.module.roles import features_of, is_conv1d, is_linear, roles_of, stacks_experts
from distfp8.quantization.binding import Binding
from distfp8.quantization.slots import drop_scaling_keys
from distfp8.quantization.specs import checked_recipe
from distfp8.recipe import Recipe
from distfp8.settings import notice

Model = TypeVar("Model", bound=nn.Module)

WHY_NOT = "_distfp8_left_out"  # the attribute in which a linear keeps the reason, for `explain`


def convert(
    model: Model,
    recipe: Recipe | None = None,
    *,
    filter: Callable[[nn.Module, str], bool] | None = None,
    mesh: DeviceMesh | None = None,
) -> Model:
    """Make the model's nn.Linears, and transformers' Conv1Ds and experts, run in FP8, in place. Returns `model`.

    Output heads, routers and adapters are left out. `filter(module, name)` replaces that rule with its own choice.

    The layers use `recipe`, by default `Float8CurrentScaling()`, wherever no autocast of ours is active. They stay
    instances of their classes, with the same parameters and hooks. Delayed amaxes are reduced over the "cp" dimension
    of `mesh`.
    """
    check_model("convert", model, filter, "convert it")
    if mesh is not None and not (isinstance(mesh, DeviceMesh) and mesh.mesh_dim_names):
        raise ValueError(f"mesh={mesh!r} must be a DeviceMesh with named dimensions, as init_distributed gives.")
    binding, reasons = Binding(checked_recipe(recipe)), _reasons(model, filter)
    if all(reasons.values()):
        notice(f"convert found no linear layer to convert in {class_name(model)}. distfp8.explain(model) says why.")
    seen = {each for module in reasons for each in module.modules()}
    others = [(name, each) for name, each in model.named_modules() if each not in seen]
    if stacked := [name or type(each).__name__ for name, each in others if stacks_experts(name, each)]:
        notice(f"convert left out these experts, whose weights are stacked in one parameter: {', '.join(stacked)}.")
    for module, reason in reasons.items():
        if reason is not None and WHY_NOT not in vars(module):
            register_load_hook(module, _drop_scales)
        vars(module)[WHY_NOT] = reason
        if reason is None:
            layer = (Converted if is_linear(module) else ConvertedExperts).of(module)
            layer.bind(binding)
            if mesh is not None and "cp" in (mesh.mesh_dim_names or ()):
                layer.set_context_parallel_group(mesh.get_group("cp"))
    return model


def _drop_scales(state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A layer that is left out loads what it saved while it was converted."""
    for gemm in ("", *GEMMS):
        drop_scaling_keys(state_dict, f"{prefix}{gemm}fp8_")


def accepts(filter: Callable[[nn.Module, str], bool], module: nn.Module, name: str) -> bool:
    """A filter that was written for linears may read what experts lack."""
    try:
        return filter(module, name)
    except AttributeError as error:
        if is_linear(module) or error.obj not in (module, None):
            raise
        notice(f"`filter` leaves out each {class_name(module)}, since it fails on one with: {error}")
        return False


def _reasons(model: nn.Module, filter: Callable[[nn.Module, str], bool] | None) -> dict[nn.Module, str | None]:
    """For each linear and each stack of experts, why it is left out, or None."""
    layers = {module: name for name, module in model.named_modules() if is_linear(module) or is_experts(module)}
    unused = {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    reasons: dict[nn.Module, str | None] = {}
    obstacles: dict[nn.Module, str] = dict.fromkeys(unused, "nn.MultiheadAttention reads its weight and never calls it")
    roles = roles_of(model) if filter is None else {}
    for module, name in layers.items():
        if is_conv1d(module):  # a filter reads these of any linear
            module.in_features, module.out_features = features_of(module)  # type: ignore[assignment]
        if module in roles or (filter is not None and not accepts(filter, module, name)):
            reasons[module] = f"it is {roles[module]}" if module in roles else "convert's filter left it out"
            continue
        _refuse_shards(module, name)
        if reason := obstacles.get(module) or (obstacle if is_linear(module) else experts_obstacle)(module):
            notice(f"convert leaves a {class_name(module)} as it is, since {reason}.")
        else:
            obstacles |= dict.fromkeys(list(module.modules())[1:], "it is part of a converted layer")
        reasons[module] = reason
    return reasons


def _refuse_shards(module: nn.Module, name: str) -> None:
    if not isinstance(module, Bound) and hasattr(module._parameters.get("down_proj"), "device_mesh"):
        raise ValueError(
            f"{name}.down_proj is a DTensor. Call convert before the model is sharded, or else leave its experts out "
            "with `filter`."
        )
    if not isinstance(module, Converted) and hasattr(module._parameters.get("weight"), "device_mesh"):
        raise ValueError(
            f"{name}.weight is a DTensor. Call convert before fully_shard, and parallelize the layer with "
            "distfp8.ColwiseParallel or distfp8.RowwiseParallel, or else leave it out with `filter`."
        )
