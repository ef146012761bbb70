"""A token count that notices when a loss is divided by it, and makes that a share: see `shares`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from distfp8._torch import subclass_functions_disabled, tree_map_only
from distfp8.distributed.gradients.groups import workspaces_of
from distfp8.distributed.gradients.shares import as_share, handle_of

_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__")
_INVERSES = ("reciprocal", "__rdiv__", "__rtruediv__")
_PRODUCTS = ("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")
_SUMS = ("add", "add_", "__add__", "__radd__", "__iadd__")
_KEEPING = (
    *("to", "cpu", "cuda", "float", "double", "long", "type", "type_as", "as_tensor", "clone", "detach"),
    *("clamp", "clamp_", "clamp_min", "maximum", "reshape", "view", "squeeze", "__getitem__", "stack", "sum"),
)


class Counted(NamedTuple):
    handle: int  # of the ranks whose tokens it covers
    inverse: bool = False  # the value has the count below the line


def counted_over(mesh: DeviceMesh) -> Counted:
    return Counted(handle_of(frozenset(mesh.mesh.flatten().tolist())))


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
