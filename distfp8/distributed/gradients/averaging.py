"""Spread parameters under the wrappers that average gradients.

FSDP2 divides by the number of ranks that it shards over. A spread gradient also has the tokens of the other ranks in
each of their groups, so its mean is over all of those, and the rest of that division is made here.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from distfp8 import _torch
from distfp8.distributed.gradients.copies import check_same_rows
from distfp8.distributed.gradients.groups import Members, covers, overlap
from distfp8.module.spread import spread_modules, spread_over
from distfp8.quantization.agreement import merged
from distfp8.tensor_parallel.ledger import Mean
from userbuffers.workspace import Workspace

_SHARD = (
    'Call fully_shard(experts, mesh=mesh["expert_dp"]) on each layer\'s experts, and then on the modules around them.'
)

fed_by: "weakref.WeakKeyDictionary[Any, frozenset[int]]" = weakref.WeakKeyDictionary()  # by FSDP2's group of such


def _named(record: Any) -> str:
    module, name = _torch.owner_and_name(record)
    return f"{_torch.class_name(module)}.{name}"


def _spread_of(group: Any) -> Workspace | None:
    """That of all the parameters in one of FSDP2's groups. Raises if it would mix what differs."""
    records = {spread_over(*_torch.owner_and_name(record)): record for record in _torch.records_of(group)}
    if (spread := next(filter(None, records), None)) is None:
        return None
    ranks, name = tuple(_torch.mesh_of(group).mesh.flatten().tolist()), _named(records.pop(spread))
    if overlap(spread.ranks, ranks):
        raise ValueError(f"FSDP2 shards {name} over ranks {list(ranks)}, which hold different experts. {_SHARD}")
    if records:
        other = _named(next(iter(records.values())))
        raise ValueError(f"One call of fully_shard has both {name} and {other}, which is not spread alike. {_SHARD}")
    return spread


def _start(original: Callable[[Any], None], group: Any) -> None:
    """Collective over the group's mesh. FSDP2 calls it before the first forward."""
    if group not in fed_by and (spread := _spread_of(group)) is not None:
        workspaces = [Workspace.of(each) for each in _torch.mesh_of(group).get_all_groups() if each.size() > 1]
        for workspace in workspaces:
            check_same_rows(spread, workspace, _SHARD)
        fed = merged((rank in spread.ranks for rank in range(dist.get_world_size())), workspaces)
        fed_by[group] = frozenset(rank for rank, feeds in enumerate(fed) if feeds)

        def divide(group: Any, gradients: Tensor) -> None:
            if _torch.divide_factor_of(group) is None:  # the user's is the whole divisor
                gradients.div_(spread.size)

        _torch.after_reduction(group, divide)
    original(group)


def refuse_spread(wrapper: nn.Module, name: str, child: nn.Module | None) -> None:
    """A hook on the registration of submodules. It comes before DDP gives every rank the first one's values."""
    if isinstance(wrapper, nn.parallel.DistributedDataParallel) and name == "module":
        held = set(map(id, _torch.ddp_parameters(wrapper)))
    elif name == _torch.FSDP1_CHILD and child is not None:
        held = set(map(id, child.modules()))
    else:
        return
    for module in spread_modules:
        for own, parameter in module._parameters.items():
            if {id(parameter), id(module)} & held and (spread := spread_over(module, own)) is not None:
                raise ValueError(
                    f"Ranks {list(spread.ranks)} hold different experts in {_torch.class_name(module)}.{own}, which "
                    f"{type(wrapper).__name__} would mix. Use distfp8.sync_gradients or fully_shard in its place."
                )


def check_mean(name: str, own: Mean | None, others: Iterable[Mean], groups: Iterable[Members] = ()) -> None:
    """Raise unless a spread gradient is averaged over the ranks that the others are, and over whole `groups`."""
    ranks = frozenset[int]() if own is None else own.ranks
    averaged: list[Members] = [each.ranks for each in others if each.divisor != 1]
    for wanted in sorted(averaged, key=len, reverse=True) + [each for each in groups if overlap(each, ranks)]:
        if not covers(ranks, wanted):
            state = "is not averaged" if own is None else f"is averaged only over ranks {sorted(ranks)}"
            raise ValueError(
                f"The gradient of {name} {state}, but must be the mean over ranks {sorted(wanted)} to match the "
                f"others. {_SHARD} Or use distfp8.sync_gradients without any wrapper."
            )


nn.modules.module.register_module_module_registration_hook(refuse_spread)
_torch.patch_fsdp_start(_start)
