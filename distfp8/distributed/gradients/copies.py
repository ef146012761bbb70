"""Which ranks of a mesh hold the same rows of a spread parameter.

Its gradient has the tokens of its own group's ranks already. What it lacks is with the ranks that have the same place
in the other groups. Those need not lie along a dimension of the mesh, and then get a group of their own.
"""

import functools
from array import array
from collections import Counter

import torch.distributed as dist

from distfp8._torch import group_among
from distfp8.distributed.gradients.groups import SAME_MODEL, covers
from distfp8.quantization.agreement import merged, state
from distfp8.tensor_parallel.ledger import Ranks
from userbuffers.workspace import Workspace

_known: dict[Ranks, Workspace] = {}
_made = Counter[Ranks]()


def offer(group: dist.ProcessGroup) -> None:
    """It serves if its ranks turn out to hold copies."""
    workspace = Workspace.of(group)
    _known[workspace.ranks] = workspace


def check_same_rows(spread: Workspace, among: Workspace, remedy: str) -> None:
    """Collective over `among`."""
    state(among, f"share {spread.rank} of {spread.size} of the experts", remedy)


def _workspace_of(ranks: Ranks) -> Workspace:
    """Collective over those ranks."""
    if ranks not in _known or _known[ranks].ended():
        _made[ranks] += 1
        offer(group_among(ranks, f"distfp8 copies {_made[ranks]}"))
    return _known[ranks]


def _holders(spread: Workspace, data: list[Workspace]) -> Ranks:
    """Collective over the grid of `data`: those of its ranks that have this one's rows."""
    places = array("I", [0]) * dist.get_world_size()
    places[dist.get_rank()] = own = spread.rank + 1
    for workspace in data:
        workspace.agree("a search for the copies of its experts", SAME_MODEL)
    return tuple(rank for rank, place in enumerate(array("I", merged(places.tobytes(), data))) if place == own)


@functools.cache
def _grid(spread: Workspace, named: tuple[tuple[str, Workspace], ...]) -> dict[str, Workspace]:
    data, grid = dict(named), {}
    if (tp := data.pop("tp", None)) is not None and not covers(spread.ranks, tp.ranks):
        check_same_rows(spread, tp, "An expert-parallel group must have one rank of a tensor-parallel group, or all.")
        grid["tp"] = tp
    if len(ranks := _holders(spread, list(data.values()))) > 1:
        along = (each for each in data.values() if set(each.ranks) == set(ranks))
        grid["expert_dp"] = next(along, None) or _workspace_of(ranks)
    return grid


def grid_of(spread: Workspace | None, workspaces: dict[str, Workspace]) -> dict[str, Workspace]:
    """What stands for a mesh's groups, for a parameter that is spread over that group or not at all.

    The first call for each is collective over the mesh.
    """
    return workspaces if spread is None else _grid(spread, tuple(workspaces.items()))
