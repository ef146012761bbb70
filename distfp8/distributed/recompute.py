"""Transformer Engine's `checkpoint`, on `torch.utils.checkpoint`, which needs no help to recompute in FP8."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint as stock
from torch import Tensor, nn
from torch.nn.functional import pad

import userbuffers
from distfp8._torch import saved_tensor_hooks
from distfp8.module.base import Layer
from userbuffers.workspace import Workspace

_Contexts = Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]]


def _states_of(states: dict[str, Any]) -> dict[str, Any]:
    """A copy. Some trackers hold generators, which move on."""
    return {name: each.clone_state() if isinstance(each, torch.Generator) else each for name, each in states.items()}


@contextmanager
def _rewound(tracker: Any, states: dict[str, Any]) -> Iterator[None]:
    present = tracker.get_states()
    tracker.set_states(_states_of(states))
    try:
        yield
    finally:
        tracker.set_states(present)


def _replaying(function: Callable[..., Any], contexts: _Contexts, tracker: Any) -> Callable[..., Any]:
    """Its first call runs in the first context, and later ones in the second, with the tracker as it was."""
    first, again = contexts()
    unused, states = [first], {} if tracker is None else _states_of(tracker.get_states())

    def run(*args: Any) -> Any:
        if unused:
            with unused.pop():
                return function(*args)
        with again, nullcontext() if tracker is None else _rewound(tracker, states):
            return function(*args)

    return run


def _own(output: Any) -> Any:
    """A reentrant checkpoint makes itself the source of its outputs. On a parameter, its backward would never end."""
    return output.clone() if isinstance(output, nn.Parameter) else output


def _positional(function: Callable[..., Any], names: list[str], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Takes the named keywords as its last arguments, since a reentrant checkpoint follows no others' gradients."""
    fixed = {name: each for name, each in kwargs.items() if name not in names}

    def run(*args: Any) -> Any:
        count = len(args) - len(names)
        result = function(*args[:count], **dict(zip(names, args[count:])), **fixed)
        return tuple(_own(each) for each in result) if type(result) is tuple else _own(result)

    return run


def _identity(x: Tensor) -> tuple[Any, ...]:
    """A hook that held x itself would keep it alive."""
    return x.data_ptr(), x.shape, x.stride(), x.dtype


def _distributing(function: Any, args: tuple[Any, ...], group: dist.ProcessGroup | None) -> AbstractContextManager[Any]:
    """Hooks under which each rank saves only its share of the first argument. Any hooks around them get that share."""
    if not (args and isinstance(args[0], Tensor) and dist.is_initialized()):
        raise ValueError("distribute_saved_activations=True needs torch.distributed, and a tensor as first argument.")
    modules = function.modules() if isinstance(function, nn.Module) else ()
    if any(isinstance(each, Layer) and each.sequence_parallel for each in modules):
        raise ValueError(
            "distribute_saved_activations=True needs the same input on every rank, and under sequence_parallel=True "
            "it is split already. Leave it out."
        )
    group = dist.group.WORLD if group is None else group
    workspace, first = Workspace.of(group), _identity(args[0])
    store, fetch = saved_tensor_hooks() or (Tensor.detach, lambda x: x)

    def pack(x: Tensor) -> tuple[Any, torch.Size | None]:
        if _identity(x) != first:
            return store(x), None
        length = -(-x.numel() // workspace.size)
        share = x.detach().reshape(-1)[workspace.rank * length :][:length]
        return store(pad(share, (0, length - len(share))) if len(share) < length else share.clone()), x.shape

    def unpack(packed: tuple[Any, torch.Size | None]) -> Tensor:
        x, shape = fetch(packed[0]), packed[1]
        return x if shape is None else userbuffers.all_gather(x, group)[: shape.numel()].view(shape)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: dist.ProcessGroup | None = None,
    use_reentrant: bool = True,
    context_fn: _Contexts = stock.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, which saves only its arguments and runs again in the backward.

    The recompute draws the same numbers from the tracker. With `distribute_saved_activations` the ranks of `tp_group`
    (by default all) must pass the same first argument, and each keeps a share of it.
    """
    if not torch.is_grad_enabled():
        with context_fn()[0]:
            return function(*args, **kwargs)
    if debug and use_reentrant:
        raise ValueError("debug=True needs use_reentrant=False.")
    tracked = {name: each for name, each in kwargs.items() if isinstance(each, Tensor) and each.requires_grad}
    run = _positional(function, list(tracked), kwargs)
    options: dict[str, Any] = {} if use_reentrant else {"determinism_check": determinism_check, "debug": debug}
    if not use_reentrant and context_fn is not stock.noop_context_fn:
        options["context_fn"], context_fn = context_fn, stock.noop_context_fn  # torch takes it in this mode alone
    if get_rng_state_tracker is not None or context_fn is not stock.noop_context_fn:
        run = _replaying(run, context_fn, None if get_rng_state_tracker is None else get_rng_state_tracker())
    with _distributing(function, args, tp_group) if distribute_saved_activations else nullcontext():
        return stock.checkpoint(run, *args, *tracked.values(), use_reentrant=use_reentrant, **options)
