"""A prepared model's experts, and how a mesh's "ep" ranks spread them."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8._torch import class_name
from distfp8.module.converted_experts import ConvertedExperts, experts_obstacle, is_experts
from distfp8.module.roles import is_adapted
from distfp8.settings import notice
from userbuffers.workspace import Workspace


def splittable_experts(model: nn.Module) -> list[Any]:
    """Those of which a rank can hold a share. An adapter on their weights is made for all of them."""
    adapted = {inner for each in model.modules() if is_adapted(each) for inner in each.children()}
    return [each for each in model.modules() if is_experts(each) and not (each in adapted or experts_obstacle(each))]


def expert_group(mesh: DeviceMesh | None, model: nn.Module) -> dist.ProcessGroup | None:
    """The ranks over which the model's `splittable_experts` are to be spread, if there are several."""
    group = None
    with contextlib.suppress(KeyError):  # only a mesh from init_distributed has the name
        group = None if mesh is None else mesh.get_group("ep")
    if group is None or group.size() == 1:
        return None
    if not (found := splittable_experts(model)):
        raise ValueError(
            f"The mesh has ep={group.size()}, but this {class_name(model)} has no experts to spread. They must use "
            "transformers' experts interface, and have no adapter, which PEFT's 'all-linear' gives them too. "
            "Adapt only attention's linears, or leave ep out."
        )
    for count in (len(each.down_proj) for each in found):
        if count % group.size():
            fitting = ", ".join(str(ranks) for ranks in range(1, count + 1) if not count % ranks)
            raise ValueError(f"{count} experts do not divide among ep={group.size()} ranks. Use ep={fitting}.")
    if len(found) < sum(map(is_experts, model.modules())):
        notice("experts that have an adapter, or cannot be converted, are not spread. FSDP2 gathers them whole.")
    return group


def converted_experts(model: nn.Module) -> list[ConvertedExperts]:
    """The `splittable_experts`. Those that a filter left out get no recipe, as split linears do not."""
    return list(map(ConvertedExperts.of, splittable_experts(model)))


@torch.no_grad()
def whole(tensor: Any, spread: Workspace | None) -> Tensor:
    """Collective, among the ranks that hold parts of it."""
    if hasattr(tensor, "device_mesh"):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # FSDP2 may keep its shards on the host
    return tensor if spread is None else spread.gathered(tensor.contiguous())
