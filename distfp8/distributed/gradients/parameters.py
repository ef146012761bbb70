"""A model's parameters, each with how it lies on the ranks, and what DDP or FSDP2 does to its gradient."""

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from distfp8 import _torch
from distfp8.distributed.gradients.averaging import fed_by
from distfp8.distributed.gradients.groups import covers, overlap
from distfp8.module.base import Layer
from distfp8.module.spread import spread_over
from distfp8.module.weight_gradients import fused_entries, fusing_layers
from distfp8.tensor_parallel.ledger import Entry, Mean, entry_of
from userbuffers._torch import is_alive
from userbuffers.workspace import Workspace

_ddps: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()

WRAPPERS = re.compile(rf"\b({_torch.COMPILED_CHILD}|{_torch.CHECKPOINTED_CHILD})\.")  # only some ranks may have them

_NOTED = "_distfp8_parameter_attributes"


class _Attributes(dict[str, dict[str, Any]]):
    """By parameter name. The module holds them, since one that refers to it would keep a weak key alive for ever."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy of the module gets None, so that its pickle needs nothing of ours."""
        return type(None), ()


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
        self.trained: set[Mean] = set()  # of those that have a parameter to train
        for ddp in list(_ddps):
            if _torch.ddp_is_built(ddp) and is_alive(ddp.process_group):
                ranks = frozenset(dist.get_process_group_ranks(ddp.process_group))
                wrapper = Wrapper(ddp, Mean(ranks, len(ranks)))
                self.trained.add(wrapper.mean)
                self._found |= dict.fromkeys(map(id, _torch.ddp_parameters(ddp)), (wrapper, None))
        for group in _torch.fsdp_groups():
            ranks = fed_by.get(group) or self.ranks_of(_torch.mesh_of(group))
            wrapper = Wrapper(group, Mean(ranks, _torch.divide_factor_of(group) or len(ranks)))
            for record in _torch.records_of(group):
                forms = _torch.sharded_parameter(record), _torch.gathered_parameter(record)
                if forms[0].requires_grad:
                    self.trained.add(wrapper.mean)
                self._found |= {id(each): (wrapper, record) for each in forms if each is not None}

    def of(self, parameter: Tensor) -> tuple[Wrapper | None, Any]:
        """Also FSDP2's record of the parameter, which may be its shard or its gathered form."""
        return self._found.get(id(parameter), (None, None))


def any_ddp_skipped() -> bool:
    return any(not _torch.ddp_will_reduce(ddp) for ddp in _ddps if _torch.ddp_is_built(ddp))


def _noted(module: nn.Module) -> dict[str, dict[str, Any]]:
    return vars(module).get(_NOTED) or {}


def note_parameter(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """A hook on registration. `fully_shard` and `to_empty` bypass it, with new parameters that lack the attributes."""
    if type(parameter) is nn.Parameter:
        vars(module)[_NOTED] = _Attributes(_noted(module) | {name: vars(parameter)})


def tags_of(module: nn.Module, name: str, parameter: Tensor) -> dict[str, Any]:
    own = module._tags().get(name, {}) if isinstance(module, Layer) else {}
    return own | _noted(module).get(name, {}) | vars(parameter)


def layout_of(parameter: Tensor) -> Any:
    """What has the mesh and the placements of a parameter that is or was a DTensor; for any other, None."""
    return parameter if isinstance(parameter, DTensor) else _torch.former_layout(parameter)


def groups_of(tensor: Tensor, replicated: bool) -> tuple[dist.ProcessGroup, ...]:
    """Those over which a DTensor is replicated, or else those over which it is split."""
    layout = layout_of(tensor)
    placements = enumerate(() if layout is None else layout.placements)
    return tuple(layout.device_mesh.get_group(i) for i, each in placements if each.is_replicate() == replicated)


def is_split_over(tensor: Tensor, ranks: tuple[int, ...]) -> bool:
    return any(overlap(Workspace.of(group).ranks, ranks) for group in groups_of(tensor, replicated=False))


class Held(NamedTuple):
    name: str
    parameter: nn.Parameter
    module: nn.Module
    sharded: bool  # among the tensor-parallel ranks
    partial: bool | None  # replicated on those, each with a part of the gradient; None if nobody has said
    wrapper: Wrapper | None
    managed: frozenset[int]  # the ranks over which a wrapper, or DTensor's own rules, look after the gradient
    record: Any  # FSDP2's
    shared: bool  # with other pipeline stages
    spread: Workspace | None  # whose ranks hold different rows, each with the gradient of all their tokens

    @property
    def mean(self) -> Mean | None:
        return None if self.wrapper is None else self.wrapper.mean

    def entry(self) -> Entry:
        """Of a parameter that is trained."""
        entry = entry_of(self.parameter, self._finder() if isinstance(self.parameter, DTensor) else None)
        if (whole := _torch.gathered_parameter(self.record)) is not None and whole.requires_grad:
            entry.watch(whole)
        return entry

    def _finder(self) -> Callable[[], Any]:
        if self.record is not None:
            record = weakref.ref(self.record)
            return lambda: None if (alive := record()) is None else _torch.sharded_parameter(alive)
        module, name = weakref.ref(self.module), self.name.rpartition(".")[2]
        return lambda: getattr(module(), "_parameters", {}).get(name)


def hold(name: str, parameter: nn.Parameter, module: nn.Module, wrappers: Wrappers) -> Held:
    wrapper, record = wrappers.of(parameter)
    parameter = parameter if record is None else _torch.sharded_parameter(record)
    tags = tags_of(module, name.rpartition(".")[2], parameter)
    sharded, partial = tags.get("tensor_model_parallel", False), tags.get("sequence_parallel")
    if isinstance(module, Layer):
        sharded = sharded or name.rpartition(".")[2] in module.sharded_parameters
        partial = partial if module.sequence_parallel is None else module.sequence_parallel
    managed = frozenset[int]() if wrapper is None else wrapper.mean.ranks
    if (layout := layout_of(parameter)) is not None:
        ranks = wrappers.ranks_of(layout.device_mesh)
        managed = ranks if covers(ranks, managed) else ranks | managed
    partial, shared = False if sharded else partial, bool(tags.get("shared_embedding"))
    spread = spread_over(module, name.rpartition(".")[2])
    return Held(name, parameter, module, sharded, partial, wrapper, managed, record, shared, spread)


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each with the prefix of its parameters' names."""
    return ((WRAPPERS.sub("", f"{path}.").lstrip("."), module) for path, module in model.named_modules())


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    yield from ((name, parameter) for name, parameter in module._parameters.items() if parameter is not None)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        # With a `device_mesh` it trains the local tensors of DTensors, and hides them from `parameters()`.
        hidden = (each for each in _torch.ddp_parameters(module) if _torch.former_layout(each) is not None)
        yield from ((f"parameter {i}", parameter) for i, parameter in enumerate(hidden))


def parameters_of(model: nn.Module) -> list[Held]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"Pass the model itself, not a {type(model).__name__}: its layers know what is sharded.")
    modules = list(named_modules(model))
    for _, module in modules:
        note_ddp(module)  # one that was copied, or made before our import
        if type(module).__name__ == "FullyShardedDataParallel":
            raise ValueError("FullyShardedDataParallel hides which part of a parameter a rank holds. Use fully_shard.")
    for layer in fusing_layers(model):
        fused_entries(layer)  # of one that has not run on this rank too
    wrappers, found = Wrappers(), dict[int, Held]()
    for prefix, module in modules:
        for name, parameter in _own_parameters(module):
            held = hold(prefix + name, parameter, module, wrappers)
            if id(held.parameter) not in found or held.sharded:
                found[id(held.parameter)] = held
    return list(found.values())


def means_of(parameters: Iterable[Held]) -> list[Mean]:
    return list({held.mean: None for held in parameters if held.mean is not None})


def spreads_of(parameters: Iterable[Held]) -> list[Workspace]:
    return list({held.spread: None for held in parameters if held.spread is not None})


def trained(parameters: list[Held]) -> list[tuple[Held, Entry]]:
    return [(held, held.entry()) for held in parameters if held.parameter.requires_grad]
