"""What DDP and FSDP2 do to a gradient, and which parameters they hold."""

import functools
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from distfp8 import _torch
from distfp8.tensor_parallel.ledger import Mean
from userbuffers._torch import is_alive

_ddps: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def note_ddp(module: nn.Module, *_: object) -> None:
    """Also a hook on the registration of submodules, since a model does not know what wraps it."""
    if isinstance(module, DistributedDataParallel):
        _ddps.add(module)


class Wrapper(NamedTuple):
    owner: Any  # a DDP, or one of FSDP2's groups
    mean: Mean

    @property
    def is_ddp(self) -> bool:
        return isinstance(self.owner, DistributedDataParallel)

    def skipped(self) -> bool:
        """Whether the latest backward may have gone without its reduction."""
        if self.is_ddp:
            return not (_torch.ddp_will_reduce(self.owner) and _torch.ddp_has_run(self.owner))
        return _torch.holds_unreduced(self.owner)


class Wrappers:
    """All those of this process, by the parameters that they hold."""

    def __init__(self) -> None:
        self.ranks_of = functools.cache(lambda mesh: frozenset(mesh.mesh.flatten().tolist()))
        self._found: dict[int, tuple[Wrapper, Any]] = {}
        self.any_trained = False
        for ddp in list(_ddps):
            if _torch.ddp_is_built(ddp) and is_alive(ddp.process_group):
                ranks = frozenset(dist.get_process_group_ranks(ddp.process_group))
                wrapper, self.any_trained = Wrapper(ddp, Mean(ranks, len(ranks))), True
                self._found |= dict.fromkeys(map(id, _torch.ddp_parameters(ddp)), (wrapper, None))
        for group in _torch.fsdp_groups():
            ranks = self.ranks_of(_torch.mesh_of(group))
            wrapper = Wrapper(group, Mean(ranks, _torch.divide_factor_of(group) or len(ranks)))
            for record in _torch.records_of(group):
                forms = _torch.sharded_parameter(record), _torch.gathered_parameter(record)
                self.any_trained |= forms[0].requires_grad
                self._found |= {id(each): (wrapper, record) for each in forms if each is not None}

    def of(self, parameter: Tensor) -> tuple[Wrapper | None, Any]:
        """Also FSDP2's record of the parameter, which may be its shard or its gathered form."""
        return self._found.get(id(parameter), (None, None))


def any_ddp_skipped() -> bool:
    return any(not _torch.ddp_will_reduce(ddp) for ddp in _ddps if _torch.ddp_is_built(ddp))
