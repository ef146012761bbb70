"""Gives a loss that is one rank's share of a mean the same gradient under any wrapper.

The ranks' gradients must be summed, and DDP and FSDP2 average them. So the share's backward multiplies by the divisor
of the wrapper that it leads to. The loss keeps its value, and no other loss is touched.

A token count notices when a loss is divided by it, and makes that a share.
"""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8._torch import current_node, subclass_functions_disabled, tree_map_only
from distfp8.distributed.gradients.groups import workspaces_of
from distfp8.distributed.gradients.parameters import Wrapper, Wrappers
from distfp8.kernels.library import operation
from distfp8.quantization.recompute import running_functions
from distfp8.tensor_parallel.ledger import Mean, entry_of

_MARK, _NEAR = "distfp8 share", 8

_counted: list[frozenset[int]] = []  # by handle, the ranks whose losses add up to the mean
_widest: "weakref.WeakKeyDictionary[Any, Mean]" = weakref.WeakKeyDictionary()  # by wrapper, of the graph it was in

_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__")
_INVERSES = ("reciprocal", "__rdiv__", "__rtruediv__")
_PRODUCTS = ("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")
_SUMS = ("add", "add_", "__add__", "__radd__", "__iadd__")
_KEEPING = (
    *("to", "cpu", "cuda", "float", "double", "long", "type", "type_as", "as_tensor", "clone", "detach"),
    *("clamp", "clamp_", "clamp_min", "maximum", "reshape", "view", "squeeze", "__getitem__", "stack", "sum"),
)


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
    mean = _mean_ahead(wrappers) if node is not None and wrappers.trained else None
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


class Counted(NamedTuple):
    handle: int  # of the ranks whose tokens it covers
    inverse: bool = False  # the value has the count below the line


def counted_over(mesh: DeviceMesh) -> Counted:
    if (ranks := frozenset(mesh.mesh.flatten().tolist())) not in _counted:
        _counted.append(ranks)
    return Counted(_counted.index(ranks))


class _Count(Tensor):
    counted: Counted
    plain: Tensor  # with the same memory: a compiled graph takes no subclass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with subclass_functions_disabled():
            plain_args, plain_kwargs = tree_map_only(_Count, plain, (args, kwargs or {}))
            return _followed(getattr(func, "__name__", ""), args, func(*plain_args, **plain_kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, _Count) else value


def ranks_counted(value: Any) -> frozenset[int]:
    """No ranks, for anything but a marked count."""
    return _counted[value.counted.handle] if isinstance(value, _Count) else frozenset()


def marked(value: Tensor, counted: Counted) -> Tensor:
    count: Any = value.as_subclass(_Count)
    count.plain, count.counted = value, counted
    return count  # type: ignore[no-any-return]


def global_token_count(
    targets: Tensor | Iterable[Tensor], mesh: DeviceMesh | None = None, ignore_idx: int = -100
) -> Tensor:
    """How many targets are not `ignore_idx`, over this rank's microbatches and the "dp" and "cp" ranks of `mesh`.

    Collective. Tensor-parallel ranks hold the same targets. The result is on the mesh's device, and is not waited for.
    A loss that is divided by it is a share of the mean, and has the same gradient under DDP and FSDP2.
    """
    parts = [targets] if isinstance(targets, Tensor) else list(targets)
    if strays := [type(part).__name__ for part in parts if not isinstance(part, Tensor)]:
        raise ValueError(f"targets holds a {strays[0]}. Pass a tensor of targets, or one for each microbatch.")
    counts = [(part != ignore_idx).sum() for part in parts] or [torch.zeros((), dtype=torch.int64)]
    count = torch.stack(counts).sum()
    if mesh is None:
        return count
    count = count.to(mesh.device_type, non_blocking=count.is_cpu)
    for name, workspace in workspaces_of(mesh).items():
        if name not in ("tp", "pp"):
            workspace.agree("a call of global_token_count")
            workspace.sum_(count)
    return marked(count, counted_over(mesh))


def _is_measured(value: Any) -> bool:
    """It may be a loss. If autograd is not recording it, a Function or a checkpoint may yet give it a graph."""
    return isinstance(value, Tensor) and not isinstance(value, _Count) and value.is_floating_point()


def _followed(name: str, args: Any, result: Any) -> Any:
    """`result` as a share, a count, the inverse of one, or else as it is."""
    one, other = (*(args[0] if name == "stack" else args), None, None)[:2]
    if name in _INVERSES or (name in _PRODUCTS + _SUMS and isinstance(one, _Count)):
        one, other = other, one
    first, second = (each.counted if isinstance(each, _Count) else None for each in (one, other))
    counted = None
    if name in _KEEPING:
        counted = first
    elif name in _SUMS and second is not None and not second.inverse:
        offset = isinstance(one, int | float) and abs(one) >= 1  # more than a sum's 0, or an epsilon
        counted = None if offset or (_is_measured(one) and name not in ("add_", "__iadd__")) else second
    elif name in _PRODUCTS + _DIVISIONS + _INVERSES and first is None and second is not None:
        counted = second if name in _PRODUCTS else Counted(second.handle, not second.inverse)
        if _is_measured(one):
            return as_share(result, counted.handle) if counted.inverse and result.requires_grad else result
    if counted is None or type(result) is not Tensor or result.requires_grad:
        return result
    return marked(result, counted)
