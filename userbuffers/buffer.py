"""What stands for a tensor while a plan is built: a place and a layout, with no data.

It has those methods of a tensor that make views, so one function serves both. The few that compute add a step to the
plan. A function of torch's refuses it, so no work can be left out of a plan unnoticed.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor

from userbuffers.native import TYPES

Shape = tuple[int, ...]

IN_SLOT, OFFSET_BITS = 1 << 63, 48  # as in csrc/common/plan.h


def dense_strides(shape: Sequence[int]) -> Shape:
    if len(shape) == 2:
        return shape[1] or 1, 1
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


class Owner(Protocol):
    def allocate(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> "Buffer": ...

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None: ...

    def copy(self, target: "Buffer", source: "Buffer") -> None: ...


class Memory:
    """What some buffers are views of. `on_release` runs when the last of them is gone, as with tensors."""

    __slots__ = ("device", "index", "on_release", "owner", "slot", "tensor")

    def __init__(self, owner: Owner, device: torch.device, slot: int, tensor: Tensor | None = None) -> None:
        self.owner, self.device, self.slot = owner, device, slot
        self.tensor = tensor  # of memory that outlives the plan, and so has no slot
        self.index = device.index if device.type == "cuda" else -1
        self.on_release: Callable[[int], None] | None = None

    def __del__(self) -> None:
        if self.on_release is not None:
            self.on_release(self.slot)


class Buffer:
    __slots__ = ("address", "dtype", "memory", "shape", "strides")
    is_meta = False

    def __init__(self, memory: Memory, address: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> None:
        self.memory, self.address, self.shape, self.strides, self.dtype = memory, address, shape, strides, dtype

    def __repr__(self) -> str:
        return f"Buffer({list(self.shape)}, {self.dtype})"

    def for_launchers(self) -> tuple[int, int, int, Shape, Shape]:
        """Read by csrc/common/tensors.h."""
        return self.address, self.memory.index, TYPES.get(self.dtype, -1), self.shape, self.strides

    @property
    def device(self) -> torch.device:
        return self.memory.device

    @property
    def is_cuda(self) -> bool:
        return self.memory.index >= 0

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def get_device(self) -> int:
        return self.memory.index

    def data_ptr(self) -> int:
        """A launcher or a step that is given it, or an offset from it, gets the real address at each run."""
        return self.address

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("A plan cannot depend on a tensor's values.")

    def is_contiguous(self) -> bool:
        shape, dense = self.shape, dense_strides(self.shape)
        if self.strides == dense or 0 in shape:
            return True
        return all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, self.strides, dense))

    def _viewed(self, shape: Shape) -> "Buffer | None":
        if -1 in shape:
            rest = prod(self.shape) // -prod(shape)
            shape = tuple([rest if size == -1 else size for size in shape])
        if shape == self.shape:
            return self
        assert prod(shape) == prod(self.shape), f"{self} has no view of shape {shape}"
        if self.is_contiguous():
            return Buffer(self.memory, self.address, shape, dense_strides(shape), self.dtype)
        try:
            strides = torch.empty_strided(self.shape, self.strides, device="meta").view(shape).stride()
        except RuntimeError:
            return None
        return Buffer(self.memory, self.address, shape, strides, self.dtype)

    def view(self, *shape: Any) -> "Buffer":
        if shape and isinstance(dtype := shape[0], torch.dtype):
            if dtype.itemsize == self.dtype.itemsize:
                return Buffer(self.memory, self.address, self.shape, self.strides, dtype)
            assert self.is_contiguous()
            resized = (*self.shape[:-1], self.shape[-1] * self.dtype.itemsize // dtype.itemsize)
            return Buffer(self.memory, self.address, resized, dense_strides(resized), dtype)
        viewed = self._viewed(_sizes(shape))
        assert viewed is not None, f"{self} with strides {self.strides} has no view of shape {shape}"
        return viewed

    def reshape(self, *shape: Any) -> "Buffer":
        viewed = self._viewed(_sizes(shape))
        return self.clone().view(*shape) if viewed is None else viewed

    def flatten(self, start: int = 0, end: int = -1) -> "Buffer":
        shape, end = self.shape, end % len(self.shape) + 1
        return self.reshape(*shape[:start], prod(shape[start:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Buffer":
        dim, (size, stride) = dim % len(self.shape), (self.shape[dim], self.strides[dim])
        sizes = [size // -prod(sizes) if each == -1 else each for each in sizes]
        strides = (*self.strides[:dim], *[stride * each for each in dense_strides(sizes)], *self.strides[dim + 1 :])
        shape = (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])
        return Buffer(self.memory, self.address, shape, strides, self.dtype)

    def split_with_sizes(self, sizes: Sequence[int], dim: int = 0) -> list["Buffer"]:
        before = (slice(None),) * (dim % len(self.shape))
        return [self[(*before, slice(stop - size, stop))] for size, stop in zip(sizes, accumulate(sizes))]

    def narrow(self, dim: int, start: int, length: int) -> "Buffer":
        return self[(*(slice(None),) * (dim % len(self.shape)), slice(start, start + length))]

    def permute(self, order: Sequence[int]) -> "Buffer":
        shape, strides = tuple([self.shape[i] for i in order]), tuple([self.strides[i] for i in order])
        return Buffer(self.memory, self.address, shape, strides, self.dtype)

    def transpose(self, first: int, second: int) -> "Buffer":
        shape, strides = list(self.shape), list(self.strides)
        shape[first], shape[second] = shape[second], shape[first]
        strides[first], strides[second] = strides[second], strides[first]
        return Buffer(self.memory, self.address, tuple(shape), tuple(strides), self.dtype)

    def t(self) -> "Buffer":
        return Buffer(self.memory, self.address, self.shape[::-1], self.strides[::-1], self.dtype)

    def __getitem__(self, index: Any) -> "Buffer":
        """By integers, slices without a step, None, and a leading ellipsis."""
        shape, strides, offset, dim = [], [], 0, 0
        index = index if type(index) is tuple else (index,)
        if index and index[0] is ...:
            index = (slice(None),) * (len(self.shape) + 1 - len(index) + index.count(None)) + index[1:]
        for each in index:
            if each is None:  # with torch's stride, since kernels judge alignment by all of them
                shape.append(1)
                strides.append(self.shape[dim] * self.strides[dim] if dim < len(self.shape) else 1)
                continue
            size, stride, dim = self.shape[dim], self.strides[dim], dim + 1
            if type(each) is slice:
                start, stop, step = each.indices(size)
                assert step == 1
                shape.append(max(0, stop - start))
                strides.append(stride)
            else:
                start = range(size)[each]
            offset += start * stride
        address = self.address + offset * self.dtype.itemsize
        return Buffer(self.memory, address, (*shape, *self.shape[dim:]), (*strides, *self.strides[dim:]), self.dtype)

    def unbind(self) -> list["Buffer"]:
        shape, strides, step = self.shape[1:], self.strides[1:], self.strides[0] * self.dtype.itemsize
        return [Buffer(self.memory, self.address + i * step, shape, strides, self.dtype) for i in range(self.shape[0])]

    def __iter__(self) -> Iterator["Buffer"]:
        return iter(self.unbind())

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "Buffer":
        sizes = _sizes(shape)
        return self.memory.owner.allocate(sizes, dense_strides(sizes), dtype or self.dtype)

    def new_empty_strided(self, shape: Sequence[int], strides: Sequence[int]) -> "Buffer":
        """The strides leave no gaps."""
        return self.memory.owner.allocate(tuple(shape), tuple(strides), self.dtype)

    def copy_(self, source: "Buffer") -> "Buffer":
        self.memory.owner.copy(self, source)
        return self

    def __setitem__(self, index: Any, source: "Buffer") -> None:
        self[index].copy_(source)

    def add_(self, other: "Buffer") -> "Buffer":
        self.memory.owner.call(Tensor.add_, (self, other))
        return self

    def zero_(self) -> "Buffer":
        self.memory.owner.call(Tensor.zero_, (self,))
        return self

    def fill_(self, value: Any) -> "Buffer":
        self.memory.owner.call(Tensor.fill_, (self, value))
        return self

    def clone(self) -> "Buffer":
        """Contiguous, as are the results of the methods below."""
        return self.new_empty(self.shape).copy_(self)

    def contiguous(self) -> "Buffer":
        return self if self.is_contiguous() else self.clone()

    def to(self, dtype: torch.dtype) -> "Buffer":
        return self if dtype == self.dtype else self.new_empty(self.shape, dtype=dtype).copy_(self)

    def float(self) -> "Buffer":
        return self.to(torch.float32)


def _sizes(shape: tuple[Any, ...]) -> Shape:
    """Given one by one, or as one sequence."""
    return shape if not shape or type(shape[0]) is int else tuple(shape[0])
