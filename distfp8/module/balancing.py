"""The trainer's side of keeping a model's experts evenly loaded."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8._torch import class_name, disable_dynamo
from distfp8.functional.inputs import described
from distfp8.functional.tally import Tally, joined
from distfp8.module.arguments import check_model
from distfp8.module.base import Layer
from distfp8.module.router import Router
from userbuffers.workspace import Workspace


def routers_of(model: nn.Module) -> list[Router]:
    return [each for each in model.modules() if isinstance(each, Router)]


def _routers_with(argument: str, caller: str, model: nn.Module) -> list[Router]:
    """Those whose argument is 0 count, so that a schedule may end there."""
    check_model(caller, model, None, "")
    routers = [each for each in routers_of(model) if getattr(each, argument) is not None]
    if not routers:
        raise ValueError(f"{caller} finds no Router with {argument} in this {class_name(model)}. Build them with it.")
    for router in routers:
        router._tally.start(router.weight.device)
    return routers


def _tallies(caller: str, model: nn.Module) -> list[Tally]:
    return [router._tally for router in _routers_with("balancing_loss", caller, model)]


def _factor(name: str, value: Any) -> float | Tensor:
    if not (isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise ValueError(f"{name} is {described(value)}, but must be one number.")
    return value.detach().view(()) if isinstance(value, Tensor) else value


@disable_dynamo
def add_balancing_loss(loss: Tensor, model: nn.Module, weight: float | Tensor = 1.0) -> Tensor:
    """`loss` plus `weight` times the sum of the routers' losses, from the training forwards since the last call.

    Call it before `loss` is divided or scaled, and do that to the result. If `loss` is a sum over this rank's tokens,
    which `global_token_count` is to divide, their number is the `weight`.
    """
    if not isinstance(loss, Tensor) or not loss.is_floating_point() or loss.numel() != 1:
        raise ValueError(f"loss is {described(loss)}, but must be a floating-point tensor with one element.")
    return joined(loss, _tallies("add_balancing_loss", model), _factor("weight", weight))


@disable_dynamo
def set_balancing_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """For a pipeline's stage, which sees no loss: from now on, each backward includes `scale` times its routers'."""
    for tally in _tallies("set_balancing_loss_scale", model):
        tally.gradient.fill_(_factor("scale", scale))
        tally.keeps_gradient = True


def _replicas(mesh: DeviceMesh | None) -> list[Workspace]:
    if mesh is None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                "Among several ranks update_expert_bias needs their mesh, or the biases would drift apart."
            )
        return []
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(f"mesh={mesh!r} must be a DeviceMesh, as init_distributed gives.")
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    return [Workspace.of(mesh.get_group(i)) for i, name in enumerate(names) if name != "pp" and mesh.size(i) > 1]


def _check_covered(model: nn.Module, mesh: DeviceMesh) -> None:
    ranks = set(mesh.mesh.flatten().tolist())
    for layer in model.modules():
        for group in layer._workspaces() if isinstance(layer, Layer) else ():
            if not ranks.issuperset(group.ranks):
                raise ValueError(
                    f"A {class_name(layer)} is spread over ranks {list(group.ranks)}, but the mesh has only "
                    f"{sorted(ranks)}. Pass update_expert_bias the whole mesh."
                )


@disable_dynamo
@torch.no_grad()
def update_expert_bias(model: nn.Module, mesh: DeviceMesh | None = None) -> list[Tensor]:
    """Raise the bias of each expert that had less than the mean load since the last call, and lower the others'.

    Call it after each step of the optimizer. Collective over `mesh`, but for its "pp". The host does not wait for the
    GPU. Returns each router's loads, as shares that add up to 1.
    """
    routers, replicas = _routers_with("expert_bias_rate", "update_expert_bias", model), _replicas(mesh)
    if mesh is not None:
        _check_covered(model, mesh)
    sizes = [router.num_experts for router in routers]
    biases: list[Any] = [router.expert_bias for router in routers]
    loads = torch.cat([router._tally.load.to(biases[0].device) for router in routers])
    for workspace in replicas:  # those that had the same tokens multiply all loads alike, which changes nothing
        workspace.agree(f"update_expert_bias, for {len(sizes)} routers with {sum(sizes)} experts")
        workspace.sum_(loads)
    shares = []
    for router, bias, load in zip(routers, biases, loads.split(sizes)):
        total = load.sum()
        bias.add_(total.sub(load, alpha=len(load)).sign_().to(bias), alpha=router.expert_bias_rate)
        router._tally.restart_load()
        shares.append(load / total.clamp(min=1))
    return shares
