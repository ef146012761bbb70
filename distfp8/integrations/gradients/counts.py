"""Token counts that notice when a loss is divided by them, and make it a share: see `shares`."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map

from distfp8.integrations.gradients.shares import as_share, handle_of

_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__")
_PRODUCTS = ("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")
_INVERSES = ("reciprocal", "__rdiv__", "__rtruediv__")
_SUMS = ("add", "add_", "__add__", "__radd__", "__iadd__", "sum")
_IN_PLACE = ("div_", "mul_", "add_", "__itruediv__", "__idiv__", "__imul__", "__iadd__")
_KEEPING = ("to", "cpu", "cuda", "float", "double", "long", "clone", "detach", "clamp", "clamp_min", "reshape", "item")


class Counted(NamedTuple):
    handle: int  # of the ranks whose tokens it covers
    inverse: bool = False  # the value has the count below the line


def counted_over(mesh: DeviceMesh) -> Counted:
    return Counted(handle_of(frozenset(mesh.mesh.flatten().tolist())))


def _follow(name: str, args: Any, result: Any) -> Any:
    """`result` as a share, a count, the inverse of one, or else as it is."""
    first, second = [
        each.counted if isinstance(each, _TensorCount | _NumberCount) else None for each in (*args, None, None)[:2]
    ]
    if name in _INVERSES:
        first, second = second, first
    if name in _DIVISIONS or name in _INVERSES:
        counted = first if second is None else None if first else Counted(second.handle, not second.inverse)
    elif name in _PRODUCTS:
        counted = None if first and second else first or second
    elif name in _SUMS:
        counted = first or second
        counted = None if counted is None or counted.inverse else counted
    else:
        counted = first if name in _KEEPING else None
    if counted is None or not isinstance(result, Tensor | int | float):
        return result
    if isinstance(result, Tensor) and result.requires_grad:
        return as_share(result, counted.handle) if counted.inverse else result
    if isinstance(result, Tensor) and ((name in _IN_PLACE and not first) or type(result) is not Tensor):
        return result
    return marked(result, counted)


def _plain(value: Any) -> Any:
    if isinstance(value, _TensorCount):
        return value.plain
    return value.real if isinstance(value, _NumberCount) else value


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    plain_args, plain_kwargs = tree_map(_plain, (args, kwargs or {}))
    return _follow(getattr(func, "__name__", ""), args, func(*plain_args, **plain_kwargs))


class _TensorCount(Tensor):
    counted: Counted
    plain: Tensor  # with the same memory: a compiled graph takes no subclass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _call(func, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _traced(name: str, compute: Callable[[Any, Any], Any]) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return _follow(name, (self, other), compute(_plain(self), _plain(other)))

    return method


class _NumberCount:
    counted: Counted
    real: Any
    __add__ = __radd__ = _traced("add", operator.add)
    __mul__ = __rmul__ = _traced("mul", operator.mul)
    __truediv__, __rtruediv__ = _traced("div", operator.truediv), _traced("__rtruediv__", lambda a, b: b / a)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a tensor: a load with `weights_only` calls nothing that gives a number."""
        dtype = torch.float64 if isinstance(self, float) else torch.int64
        return torch.tensor(self.real, dtype=dtype, device="cpu").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _IntCount(_NumberCount, int): ...  # type: ignore[misc]


class _FloatCount(_NumberCount, float): ...  # type: ignore[misc]


def marked(value: Any, counted: Counted) -> Any:
    """A tensor or a number, which stays marked through casts, sums with other counts, and products."""
    value = _plain(value)
    count: Any
    if isinstance(value, Tensor):
        count = value.as_subclass(_TensorCount)
        count.plain = value
    else:
        count = _FloatCount(value) if isinstance(value, float) else _IntCount(value)
    count.counted = counted
    return count
