"""Gives a loss that is one rank's share of a mean the same gradient under any wrapper.

The ranks' gradients must be summed, and DDP and FSDP2 average them. So the share's backward multiplies by the divisor
of the wrapper that it leads to. The loss keeps its value, and no other loss is touched.
"""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distfp8._torch import current_node
from distfp8.distributed.gradients.wrappers import Wrapper, Wrappers
from distfp8.kernels.library import operation
from distfp8.quantization.recompute import running_functions
from distfp8.tensor_parallel.ledger import Mean, entry_of

_MARK, _NEAR = "distfp8 share", 8

_counted: list[frozenset[int]] = []  # by handle, the ranks whose losses add up to the mean
_widest: "weakref.WeakKeyDictionary[Any, Mean]" = weakref.WeakKeyDictionary()  # by wrapper, of the graph it was in


def handle_of(ranks: frozenset[int]) -> int:
    if ranks not in _counted:
        _counted.append(ranks)
    return _counted.index(ranks)


def _modules_behind(value: Any, depth: int = 6) -> Iterator[nn.Module]:
    """Those that a callable is bound to, or names."""
    parts: Iterable[Any] = ()
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, functools.partial):
        parts = value.func, *value.args
    elif inspect.ismethod(value):
        parts = (value.__self__,)
    elif inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # a variable of its closure is not assigned yet
            named = inspect.getclosurevars(value)
            parts = *named.nonlocals.values(), *named.globals.values(), *(value.__defaults__ or ())
    elif isinstance(value, list | tuple):
        parts = value
    for part in parts if depth else ():
        yield from _modules_behind(part, depth - 1)


def _nodes(roots: list[Any]) -> Iterator[Any]:
    """Autograd's, nearest first."""
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        yield node
        fresh = dict.fromkeys(each for each, _ in node.next_functions if each is not None and each not in seen)
        seen.update(fresh)
        nodes += fresh


def _leaves() -> Iterator[Tensor]:
    """The parameters that the running backward will reach, with those of any backward around it."""
    for node in _nodes([current_node(), *running_functions("backward")]):
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            yield leaf
        elif (function := getattr(node, "run_function", None)) is not None:  # a reentrant checkpoint
            yield from (each for module in _modules_behind(function) for each in module.parameters())


def _mean_ahead(wrappers: Wrappers) -> Mean | None:
    """The first time, this walks the whole graph, and has the parameters outside its wrappers averaged with them."""
    found: dict[Wrapper, None] = {}
    outside = []
    for leaf in _leaves():
        if not leaf.requires_grad:
            continue
        if (wrapper := wrappers.of(leaf)[0]) is None:
            outside.append(leaf)
        elif wrapper.owner not in _widest:
            found[wrapper] = None
        else:
            return _widest[wrapper.owner] if _widest[wrapper.owner].ranks > wrapper.mean.ranks else wrapper.mean
    if not found:
        return None
    mean = max((wrapper.mean for wrapper in found), key=lambda each: (len(each.ranks), each.divisor))
    _widest.update({wrapper.owner: mean for wrapper in found})
    for leaf in (each for each in outside if type(each) is nn.Parameter):
        entry_of(leaf).mean = mean
    return mean


@operation(lambda gradient, _handle: gradient.new_empty(gradient.shape))
def undo_mean(gradient: Tensor, handle: int) -> Tensor:
    """An operation, so that a compiled backward too looks at the graph that it runs in."""
    wrappers, node = Wrappers(), current_node()
    mean = _mean_ahead(wrappers) if node is not None and wrappers.any_trained else None
    gain = 1.0 if mean is None else min(mean.divisor / len(mean.ranks), 1) * len(mean.ranks & _counted[handle])
    return (gradient * gain).contiguous()


def _hook(handle: int, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else undo_mean.__wrapped__(gradient, handle)  # type: ignore[attr-defined]


class _CompiledShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, handle: int) -> Tensor:
        ctx.handle = handle
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return undo_mean(gradient, ctx.handle), None


def as_share(loss: Tensor, handle: int) -> Any:
    if torch.compiler.is_compiling() and loss.requires_grad:
        return _CompiledShare.apply(loss, handle)
    node: Any = loss.grad_fn if loss.requires_grad else None
    if node is not None:
        # A share that is weighed anew, as for the count of all microbatches, is one already.
        if not any(_MARK in each.metadata for each in itertools.islice(_nodes([node]), _NEAR)):
            loss.register_hook(functools.partial(_hook, handle))
        node.metadata[_MARK] = True
    return loss
