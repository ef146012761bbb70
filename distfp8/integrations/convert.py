"""FP8 for a model that was written with nn.Linear."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8.integrations.converted import ConvertedLinear, is_convertible
from distfp8.recipe import Recipe
from distfp8.scaling.binding import Binding
from distfp8.scaling.specs import checked_recipe
from distfp8.settings import notice

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    recipe: Recipe | None = None,
    *,
    filter: Callable[[nn.Module, str], bool] | None = None,
    mesh: DeviceMesh | None = None,
) -> Model:
    """Make each nn.Linear for which `filter(module, name)` holds run in FP8, in place. Returns `model`.

    The layers use `recipe`, by default `Float8CurrentScaling()`, wherever no autocast of ours is active. They stay
    nn.Linears, with the same parameters and hooks. Delayed amaxes are reduced over the "cp" dimension of `mesh`.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"convert takes an nn.Module, not a {type(model).__name__}.")
    if filter is not None and not callable(filter):
        raise ValueError(f"filter={filter!r} must be a function of (module, name) that says whether to convert it.")
    if mesh is not None and not (isinstance(mesh, DeviceMesh) and mesh.mesh_dim_names):
        raise ValueError(f"mesh={mesh!r} must be a DeviceMesh with named dimensions, as init_distributed gives.")
    binding = Binding(checked_recipe(recipe))
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    chosen = {name: module for name, module in linears.items() if filter is None or filter(module, name)}
    plain = [module for name, module in chosen.items() if _is_plain(module, name)]
    if not plain:
        notice(f"convert found no nn.Linear to convert in {type(model).__name__}.")
    for module in plain:
        layer = ConvertedLinear.of(module)
        layer.bind(binding)
        if mesh is not None and "cp" in (mesh.mesh_dim_names or ()):
            layer.set_context_parallel_group(mesh.get_group("cp"))
    return model


def _is_plain(module: nn.Linear, name: str) -> bool:
    if isinstance(module, ConvertedLinear):
        return True
    if hasattr(module.weight, "device_mesh"):
        raise ValueError(
            f"{name}.weight is a DTensor. Call convert before fully_shard, and parallelize the layer with "
            "distfp8.ColwiseParallel or distfp8.RowwiseParallel, or else leave it out with `filter`."
        )
    if not is_convertible(module):
        kind = "nn.Linear whose forward was replaced" if type(module) is nn.Linear else type(module).__name__
        notice(f"convert leaves each {kind} as it is, since it may do more than nn.Linear, or never be called.")
        return False
    return True
