"""Clipping by the norm of a model that is split over the ranks."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8._torch import foreach_mul_, foreach_norm
from distfp8.distributed.gradients import groups, guard, replicas
from distfp8.distributed.gradients.parameters import Held, groups_of, parameters_of
from distfp8.distributed.gradients.sync import finish_partial_sums
from distfp8.module.weight_gradients import finish_wgrad_queues
from distfp8.tensor_parallel.ledger import gradient_of
from userbuffers.workspace import Workspace

_SplitOver = dict[tuple[dist.ProcessGroup, ...], list[tuple[str, Tensor]]]  # named gradients, by their groups


def _compare(split_over: _SplitOver, call: str) -> None:
    """A rank may lack its part of a split gradient. The others count on each rank alone, so all must have them."""
    for group in dict.fromkeys(group for over in split_over for group in over):
        sums = [f"a norm that is split over {len(over)} groups" for over in split_over if group in over]
        whole = [f"{name}.grad" for over, named in split_over.items() if group not in over for name, _ in named]
        if group.size() > 1:
            groups.compare(Workspace.of(group), call, sums + sorted(whole))


def _repeated(model: nn.Module, parameters: list[Held], pp: Workspace | None, call: str) -> set[str]:
    """The names of the copies of a tied weight that another one stands for."""
    tie = None if pp is None else replicas.tie_of(model, parameters, pp, call)
    return set() if pp is None or tie is None else set(tie.names[pp.rank == tie.first_holder :])


def measured(model: nn.Module, max_norm: float, mesh: DeviceMesh | None) -> tuple[Tensor, dict[int, Tensor | None]]:
    """The norm of the whole model's gradients, and this rank's part of each, by its parameter's `id`."""
    if not max_norm >= 0:
        raise ValueError(f"max_norm={max_norm} must be at least 0.")
    parameters, workspaces = parameters_of(model), {} if mesh is None else groups.workspaces_of(mesh)
    tp, pp, call = workspaces.get("tp"), workspaces.pop("pp", None), f"a call of clip_grad_norm_ with {max_norm=:g}"
    if tp is None and any(held.sharded for held in parameters):
        raise ValueError("The model is tensor parallel, so clip_grad_norm_ needs the mesh with its 'tp' dimension.")
    finish_wgrad_queues(model.modules())
    finish_partial_sums(parameters)
    split_over: _SplitOver = {}
    gradients = {id(held.parameter): gradient_of(held.parameter) for held in parameters}
    for held in parameters:
        over = groups_of(held.parameter, replicated=False) + ((tp.group,) if tp is not None and held.sharded else ())
        over += () if held.spread is None else (held.spread.group,)
        gradient = gradients[id(held.parameter)]
        split_over.setdefault(over, []).extend(() if gradient is None else [(held.name, gradient)])
    _compare(split_over, call)
    guard.check_before_clipping(model, parameters, workspaces)
    repeated = _repeated(model, parameters, pp, call)
    total = torch.zeros((), dtype=torch.float64, device=next((held.parameter.device for held in parameters), "cpu"))
    for over, named in split_over.items():
        squares = torch.zeros_like(total)
        if filled := [gradient for name, gradient in named if gradient.numel() and name not in repeated]:
            dtype = torch.float64 if any(g.dtype == torch.float64 for g in filled) else torch.float32
            squares = torch.stack(foreach_norm(filled, 2, dtype=dtype)).double().square().sum()
        for group in over:
            Workspace.of(group).sum_(squares)
        total += squares
    if pp is not None:
        pp.sum_(total)
    return total.sqrt().float(), gradients


def scale_down(gradients: Iterable[Tensor | None], norm: Tensor, max_norm: float) -> None:
    if present := [each for each in gradients if each is not None]:
        foreach_mul_(present, (max_norm / (norm + 1e-6)).clamp(max=1.0))


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, mesh: DeviceMesh | None = None) -> Tensor:
    """Scale the gradients so that the whole model's have an L2 norm of at most `max_norm`. Returns the norm before.

    It follows `sync_gradients`, and does not wait for the GPU. Along a "pp" dimension, ranks hold different stages.
    """
    norm, gradients = measured(model, max_norm, mesh)
    scale_down(gradients.values(), norm, max_norm)
    return norm
