"""What DDP and FSDP2 do to a gradient, and which parameters they hold."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel

from distfp8.tensor_parallel.ledger import Mean

_ddps: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def note_ddp(module: nn.Module, *_: object) -> None:
    """Also a hook on the registration of submodules, since a model does not know what wraps it."""
    if isinstance(module, DistributedDataParallel):
        _ddps.add(module)


def fsdp_groups(state: Any) -> list[Any]:
    """FSDP2's records of a module's all-gathers. Each has one of each parameter, in `fsdp_params`."""
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [group for group in groups if group is not None]


class Wrapper:
    owner: Any
    mean: Mean

    def skipped(self) -> bool:
        """Whether the latest backward may have gone without its reduction."""
        raise NotImplementedError


class Ddp(Wrapper):
    def __init__(self, module: DistributedDataParallel) -> None:
        ranks = frozenset(dist.get_process_group_ranks(module.process_group))
        self.owner, self.mean = module, Mean(ranks, len(ranks))

    def skipped(self) -> bool:
        return not (self.owner.require_forward_param_sync and self.owner._lazy_init_ran)


class Fsdp(Wrapper):
    def __init__(self, group: Any, ranks: frozenset[int]) -> None:
        self.owner, self.mean = group, Mean(ranks, group.gradient_divide_factor or len(ranks))

    def skipped(self) -> bool:
        def waits(record: Any) -> bool:
            whole = getattr(record, "_unsharded_param", None)
            return record.unsharded_accumulated_grad is not None or (whole is not None and whole.grad is not None)

        return self.owner._partial_reduce_output is not None or any(map(waits, self.owner.fsdp_params))


class Wrappers:
    """All those of this process, by the parameters that they hold."""

    def __init__(self) -> None:
        self.ranks_of = functools.cache(lambda mesh: frozenset(mesh.mesh.flatten().tolist()))
        self._found: dict[int, tuple[Wrapper, Any]] = {}
        self.any_trained = False
        for ddp in map(Ddp, _live_ddps()):
            self._found |= dict.fromkeys(map(id, ddp.owner._module_parameters), (ddp, None))
            self.any_trained = True
        for group in _live_fsdp_groups():
            wrapper = Fsdp(group, self.ranks_of(group.mesh_info.mesh))
            self.any_trained |= any(record.sharded_param.requires_grad for record in group.fsdp_params)
            for record in group.fsdp_params:
                for parameter in (record.sharded_param, getattr(record, "_unsharded_param", record.sharded_param)):
                    self._found[id(parameter)] = wrapper, record

    def of(self, parameter: Tensor) -> tuple[Wrapper | None, Any]:
        """Also FSDP2's record of the parameter, which may be its shard or its gathered form."""
        return self._found.get(id(parameter), (None, None))


def _live_ddps() -> Iterator[DistributedDataParallel]:
    """Without those whose construction failed, or whose group has been destroyed."""
    groups = dist.distributed_c10d._world.pg_group_ranks
    return (each for each in list(_ddps) if hasattr(each, "reducer") and each.process_group in groups)


def _live_fsdp_groups() -> Iterator[Any]:
    states = dict.fromkeys(reference() for reference in list(_module_state_mapping.values()))  # type: ignore[operator]
    return (group for state in states for group in fsdp_groups(state))


def any_ddp_skipped() -> bool:
    return any(not module.require_forward_param_sync for module in _ddps if hasattr(module, "reducer"))
