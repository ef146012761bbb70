"""Plans take Python off the hot path: a pass runs once on `Buffer`s, and after that its list of launches does.

A pass is a function of a hashable configuration and a tuple of tensors, some of them None, that returns such a tuple.
It must do all its work through launchers, `step` and `produce`, and read whatever else it depends on through
`guarded`. It also runs on tensors as it is. docs/architecture.md has the rules.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from userbuffers import _torch, settings
from userbuffers.buffer import Buffer, Memory, dense_strides
from userbuffers.builder import Builder, Plan, Tensors
from userbuffers.native import kernels

T = TypeVar("T")
Effect = TypeVar("Effect", bound=Callable[..., None])
Pass = Callable[[Any, Any], Any]

MOST_PLANS = 2048

# Launchers read it too: see csrc/common/plan.h.
building: ContextVar[Any] = ContextVar("building", default=None)
_plans: dict[Hashable, Plan] = {}


class _NotReady(Exception):
    """A build has come to something that takes the other ranks, or real tensors."""


class _ShapesOnly:
    """In place of a builder, for meta tensors."""

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        pass

    def produce(self, results: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return results

    def guard(self, read: Callable[[], Any], value: T) -> T:
        return value


def run(function: Pass, config: Hashable, tensors: Tensors) -> Any:
    """`function(config, tensors)`, by its plan. The first tensor is on the pass's device, and all are plain ones.
    On buffers, it becomes part of the plan that is being built."""
    first: Any = tensors[0]
    if kernels is None or type(first) is Buffer or not (first.is_cuda or first.is_cpu):
        return function(config, tensors)
    index = first.get_device()
    key = function, config, kernels.signature(tensors), index >= 0 and _torch.raw_stream(index)
    if (plan := _plans.get(key)) is not None:
        for read, value in plan.guards:
            if read() != value:
                break
        else:
            return plan.run(tensors)
    if (plan := build(function, config, tensors)) is None:
        return function(config, tensors)
    if len(_plans) >= MOST_PLANS:
        _plans.pop(next(iter(_plans)), None)
    _plans[key] = plan
    return plan.run(tensors)


def build(function: Pass, config: Any, tensors: Tensors) -> Plan | None:
    """Local, and without effects. None if the pass must first run on its tensors: see `needs_tensors`."""
    builder = Builder(tensors)
    token = building.set(builder)
    settings.observers.append(_note)
    try:
        return builder.finish(function(config, builder.inputs))
    except _NotReady:
        return None
    finally:
        settings.observers.remove(_note)
        building.reset(token)
        builder.undo()


def forget_all() -> None:
    """Call it when memory that plans may address goes away, or something changes that no guard covers."""
    _plans.clear()


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Inside, a pass on meta tensors computes nothing."""
    token = building.set(_ShapesOnly())
    try:
        yield
    finally:
        building.reset(token)


def needs_tensors() -> None:
    """Call it before anything that a build must not do, such as growing a workspace. That call of the pass then runs
    without a plan. If it is collective, all ranks must come to it alike."""
    if building.get() is not None:
        raise _NotReady


def _note(read: Callable[[], Any], value: T) -> T:
    return value if (builder := building.get()) is None else builder.guard(read, value)


def guarded(read: Callable[[], T]) -> T:
    """`read()`, or in a build what that first gave: a side stream, for one, joins a graph's capture only in the run.
    A plan serves only as long as that value stays. Settings do this by themselves."""
    return _note(read, read())


def after_build(restore: Callable[[], None]) -> None:
    """For state that a build changes only while it lasts, and that one which fails would leave changed."""
    if (builder := building.get()) is not None:
        builder.restorers.append(restore)


def call(function: Callable[..., Any], *arguments: Any) -> None:
    """Now, or at each run of the plan, with tensors in place of the buffers in its arguments and in their tuples."""
    if (builder := building.get()) is None:
        function(*arguments)
    else:
        builder.call(function, arguments)


def step(function: Effect) -> Effect:
    """Makes a function that only has effects, and takes no keywords, go through `call`."""
    return cast(Effect, functools.wraps(function)(lambda *arguments: call(function, *arguments)))


def produce(empty: Callable[[], T], function: Callable[..., Any], *arguments: Any) -> T:
    """As `call`, for a function that returns new tensors: one, or tuples of them and of None. `empty` makes the same,
    unwritten. A result with other strides than that is copied."""
    if (builder := building.get()) is None:
        return function(*arguments)
    return builder.produce(empty(), function, arguments)


def fixed(tensor: Tensor) -> Tensor:
    """For a tensor that is no argument of the pass. Whoever frees its memory calls `forget_all`."""
    if (builder := building.get()) is None:
        return tensor
    memory = Memory(builder, tensor.device, -1, tensor)
    return cast(Tensor, Buffer(memory, tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype))


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the pass's device."""
    if (builder := building.get()) is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return builder.allocate(shape, dense_strides(shape), dtype)


def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """As `torch.cat`, but one part is returned as it is."""
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[dim] = sum([part.shape[dim] for part in parts])
    dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    return produce(lambda: parts[0].new_empty(shape, dtype=dtype), torch.cat, tuple(parts), dim)


def bound(function: Callable[..., Any], *arguments: Any) -> Callable[[], object]:
    """This call, for its effects, through a plan. That holds the arguments until `forget_all`."""
    leaves, structure = _torch.tree_flatten(arguments)
    tensors = tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))

    def on(_config: None, given: Tensors) -> Tensors:
        each = iter(given)
        function(*_torch.tree_unflatten([next(each) if isinstance(x, Tensor) else x for x in leaves], structure))
        return ()

    return functools.partial(run, on, None, tensors)
