"""What DDP and FSDP2 do to a gradient, and making them sum where each rank's loss is a share of one mean."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel

from distfp8.tensor_parallel.ledger import Entry

_ddps: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
_counted: "weakref.WeakKeyDictionary[Any, frozenset[int]]" = weakref.WeakKeyDictionary()  # by `Wrapper.owner`
_latest_count: list[tuple[Callable[[], Tensor | None], frozenset[int]]] = []


def note_ddp(module: nn.Module, *_: object) -> None:
    """Also a hook on the registration of submodules, since a model does not know what wraps it."""
    if isinstance(module, DistributedDataParallel):
        _ddps.add(module)


def fsdp_groups(state: Any) -> list[Any]:
    """FSDP2's records of a module's all-gathers. Each has one of each parameter, in `fsdp_params`."""
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [group for group in groups if group is not None]


class Wrapper:
    """It averages its parameters' gradients over `ranks`."""

    owner: Any
    ranks: frozenset[int]

    def skipped(self) -> bool:
        """Whether the latest backward may have gone without that."""
        raise NotImplementedError

    def sum_over(self, counted: frozenset[int], entry: Entry) -> None:
        """From now on, and in the gradient that is there already, sum over those of its ranks that are `counted`."""
        raise NotImplementedError

    def noted_count(self) -> frozenset[int]:
        """The ranks of a count that was made while it existed, or that is still in use."""
        alive = (ranks for count, ranks in _latest_count if count() is not None)
        return _counted.get(self.owner) or next(alive, frozenset())


def _rescale(entry: Entry, factor: float) -> None:
    if factor != 1 and not entry.fused and (gradient := entry.gradient()) is not None:
        gradient.detach().mul_(factor)


class Ddp(Wrapper):
    def __init__(self, module: DistributedDataParallel) -> None:
        self.owner, self.ranks = module, frozenset(dist.get_process_group_ranks(module.process_group))

    def skipped(self) -> bool:
        return not (self.owner.require_forward_param_sync and self.owner._lazy_init_ran)

    def sum_over(self, counted: frozenset[int], entry: Entry) -> None:
        gain = len(self.ranks & counted) or 1
        _rescale(entry, gain / entry.gain)
        entry.counted, entry.gain = counted, gain


class Fsdp(Wrapper):
    def __init__(self, group: Any, ranks: frozenset[int]) -> None:
        self.owner, self.ranks = group, ranks

    def skipped(self) -> bool:
        def waits(record: Any) -> bool:
            whole = getattr(record, "_unsharded_param", None)
            return record.unsharded_accumulated_grad is not None or (whole is not None and whole.grad is not None)

        return self.owner._partial_reduce_output is not None or any(map(waits, self.owner.fsdp_params))

    def sum_over(self, counted: frozenset[int], entry: Entry) -> None:
        """A divisor that the user has set stays."""
        group, gain = self.owner, len(self.ranks & counted) or 1
        entry.counted = counted
        if group.gradient_divide_factor is None and gain > 1:
            group.gradient_divide_factor, group.force_sum_reduction_for_comms = len(self.ranks) / gain, True
            for record in group.fsdp_params:
                if (gradient := record.sharded_param.grad) is not None:
                    gradient._local_tensor.detach().mul_(gain)


class Wrappers:
    """All those of this process, by the parameters that they hold."""

    def __init__(self) -> None:
        self.ranks_of = functools.cache(lambda mesh: frozenset(mesh.mesh.flatten().tolist()))
        self._found: dict[int, tuple[Wrapper, Any]] = {}
        for module in _live_ddps():
            self._found |= dict.fromkeys(map(id, module._module_parameters), (Ddp(module), None))
        for group in _live_fsdp_groups():
            wrapper = Fsdp(group, self.ranks_of(group.mesh_info.mesh))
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


def note_count(count: Tensor, ranks: frozenset[int]) -> None:
    """The tokens of `ranks` have been counted together. Which model's loss that divides shows only at its sync."""
    _latest_count[:] = [(weakref.ref(count), ranks)]
    _counted.update(dict.fromkeys([*_live_ddps(), *_live_fsdp_groups()], ranks))
