"""A mesh's groups, and how their ranks check that they hold the same tensors."""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from distfp8.quantization.agreement import alike, device_of, state
from userbuffers.workspace import Workspace

Members = tuple[int, ...] | frozenset[int]

SAME_MODEL = "Ranks must hold the same model, with the same parameters frozen, and make the same calls."
_DIMENSIONS = ("dp", "cp", "tp", "pp", "ep", "expert_dp")
_FOLDS = 7  # divides few tensors' rows, so that sums which cancel along a dimension still show


def workspaces_of(mesh: DeviceMesh) -> dict[str, Workspace]:
    """The mesh's dimensions that have more than one rank."""
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(f"mesh={mesh!r} must be a DeviceMesh, as init_distributed gives.")
    names = mesh.mesh_dim_names or ()
    if not names or not all(name in _DIMENSIONS or name.startswith("dp_") for name in names):
        raise ValueError(
            f"The mesh has dimensions {names}. Name them 'dp', 'cp' and 'tp', as init_distributed does. "
            "It may also have 'pp', 'ep', 'expert_dp', and several that begin with 'dp_'."
        )
    return {name: Workspace.of(mesh.get_group(name)) for i, name in enumerate(names) if mesh.size(i) > 1}


def replica_groups(workspaces: dict[str, Workspace]) -> dict[tuple[int, ...], bool]:
    """The ranks of each group that holds copies, and whether it is the tensor-parallel one."""
    return {workspace.ranks: name == "tp" for name, workspace in workspaces.items() if name != "pp"}


@functools.lru_cache(maxsize=64)
def covers(one: Members, other: Members) -> bool:
    return set(one).issuperset(other)


@functools.lru_cache(maxsize=64)
def overlap(one: Members, other: Members) -> bool:
    """Whether two of this rank's groups have another rank in common."""
    return len(set(one).intersection(other)) > 1


def same_lists(workspace: Workspace, call: str, items: list[str]) -> bool:
    """Collective. Raises unless all ranks are in that call."""
    return alike(items, functools.partial(state, workspace, call, SAME_MODEL))


def compare(workspace: Workspace, call: str, items: list[str]) -> None:
    """Collective: raise unless all ranks are in one call with the same items, and name the first that differs."""
    if not same_lists(workspace, call, items):
        for item in (*items, "no further gradient"):
            state(workspace, f"{item} in {call}", SAME_MODEL)


def _sketch(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    flat = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
    flat = flat.view(torch.uint8) if flat.element_size() == 1 else flat
    flat = flat if flat.is_floating_point() else flat.float()
    dtype, whole = torch.promote_types(flat.dtype, torch.float32), len(flat) // _FOLDS * _FOLDS
    sums = flat[:whole].view(-1, _FOLDS).sum(0, dtype=dtype)
    sums[: len(flat) - whole] += flat[whole:]
    return torch.cat([torch.linalg.vector_norm(flat, dtype=dtype)[None], sums]).double()


def sketches(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """A row for each tensor: its norm, then a few sums that change with it. None stands for zeros."""
    rows = torch.zeros(len(tensors), 1 + _FOLDS, dtype=torch.float64, device=device)
    for row, tensor in zip(rows, tensors):
        if tensor is not None:
            row.copy_(_sketch(tensor))
    return rows


def spreads(low: Tensor, high: Tensor) -> list[float]:
    """Between two sets of sketches, relative to the norm: NaN where both are of zeros, or one is not finite."""
    ratios = (high - low).abs().amax(1) / torch.maximum(low[:, 0], high[:, 0])
    return ratios.where(low.isfinite().all(1) & high.isfinite().all(1), torch.nan).tolist()


def spreads_over(tensors: Sequence[Tensor | None], workspace: Workspace) -> list[float]:
    """Collective, and waits for the GPU: how far the ranks' tensors lie apart, as in `spreads`."""
    if not tensors:
        return []
    own = sketches(tensors, device_of(workspace))
    bounds = torch.stack([own, -own]).nan_to_num(torch.inf, torch.inf, torch.inf)  # a maximum may drop a NaN
    dist.all_reduce(bounds, dist.ReduceOp.MAX, workspace.group)
    return spreads(-bounds[1], bounds[0])
