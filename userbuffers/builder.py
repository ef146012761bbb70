"""Collects the steps of one pass, and gives its buffers their memory. csrc/userbuffers/steps.h runs them."""

import functools
from collections.abc import Callable, Iterator
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from userbuffers import _torch, native
from userbuffers.buffer import IN_SLOT, OFFSET_BITS, Buffer, Memory, Shape

Tensors = tuple[Tensor | None, ...]
Fetch = Callable[[list[Any]], Any]  # from the slots of a run

# Scratch up to this size shares one allocation. Larger buffers come and go when their tensors would, so a plan's peak
# is that of its pass.
SMALL_BYTES = 1 << 18
_ALIGNMENT = 512


class Plan(NamedTuple):
    guards: tuple[tuple[Callable[[], Any], Any], ...]
    run: Callable[[Tensors], Any]
    steps: list[Any]


class _Slot:
    """The layout of the tensor that a run holds there."""

    __slots__ = ("address", "allocated", "dtype", "is_tensor", "number", "shape", "strides")

    def __init__(self, number: int, shape: Shape, strides: Shape, dtype: torch.dtype, misalignment: int = 0) -> None:
        self.number, self.shape, self.strides, self.dtype = number, shape, strides, dtype
        self.address = IN_SLOT + (number << OFFSET_BITS) + misalignment
        self.allocated = False  # by the plan. Otherwise it is an input, or a step's result
        self.is_tensor = False  # Python gets to see it

    def holds(self, buffer: Buffer) -> bool:
        same_place = buffer.address == self.address and buffer.dtype == self.dtype
        return same_place and buffer.shape == self.shape and buffer.strides == self.strides


def _view(base: Tensor, offset: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list):
        for each in tree:
            yield from _leaves(each)
    else:
        yield tree


def _conformed(tensor: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    assert tensor.shape == shape and tensor.dtype == dtype, f"{tensor.dtype} {tensor.shape} is not {dtype} {shape}"
    if tensor.data_ptr() % 16 == 0:
        if (actual := tensor.stride()) == strides:
            return tensor
        if all(size <= 1 or ours == theirs for size, ours, theirs in zip(shape, actual, strides)):
            return tensor.as_strided(shape, strides)
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def allocator(device: torch.device) -> Callable[[Shape, Shape, torch.dtype], Tensor]:
    if device.type == "cpu" or _torch.current_device() == device.index:
        return _torch.empty_strided(device.type)
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Builder:
    def __init__(self, tensors: Tensors) -> None:
        first: Any = tensors[0]
        self.device, self._index = first.device, first.get_device()
        self.steps: list[Any] = []  # launches, calls, a `_Slot` where it is filled, and its number where it is emptied
        self.restorers: list[Callable[[], None]] = []
        self._guards: dict[Callable[[], Any], Any] = {}
        self._slots: list[Any] = []
        self.inputs = tuple([self._input(tensor) for tensor in tensors])
        # Launches name their streams. Calls and allocations take torch's current one, which a run must then set too.
        self._home = self._stream = self._index >= 0 and _torch.raw_stream(self._index)
        self._leaves_home = False
        if self._index >= 0:
            self.guard(_torch.current_device, _torch.current_device())

    def _input(self, tensor: Tensor | None) -> Buffer | None:
        if tensor is None:
            self._slots.append(None)
            return None
        slot = _Slot(len(self._slots), tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % 16)
        self._slots.append(slot)
        return Buffer(Memory(self, tensor.device, slot.number), slot.address, slot.shape, slot.strides, slot.dtype)

    def guard(self, read: Callable[[], Any], value: Any) -> Any:
        return self._guards.setdefault(read, value)

    def undo(self) -> None:
        for restore in reversed(self.restorers):
            restore()
        self.inputs, self.restorers = (), []  # they refer to this builder

    def _follow_stream(self) -> None:
        if self._index >= 0 and (stream := _torch.raw_stream(self._index)) != self._stream:
            self._stream, self._leaves_home = stream, True
            self.steps.append((torch.cuda.set_stream, (torch.cuda.current_stream(self._index),), ()))

    def allocate(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Buffer:
        self._follow_stream()
        slot = _Slot(len(self._slots), shape, strides, dtype)
        memory, slot.allocated = Memory(self, self.device, slot.number), True
        memory.on_release = self.steps.append
        self._slots.append(slot)
        self.steps.append(slot)
        return Buffer(memory, slot.address, shape, strides, dtype)

    def _fetch(self, value: Any) -> Fetch | None:
        """None for a value that is the same at every run. What it returns holds no buffer, or that would never go."""
        if type(value) is Buffer:
            layout, memory = (value.shape, value.strides, value.dtype), value.memory
            if memory.tensor is not None:
                view = _view(memory.tensor, value.address - memory.tensor.data_ptr(), *layout)
                return lambda _: view
            slot = self._slots[memory.slot]
            slot.is_tensor, number, offset = True, slot.number, value.address - slot.address
            if slot.holds(value):
                return itemgetter(number)
            if not offset and value.dtype == slot.dtype:
                shape, strides = value.shape, value.strides
                return lambda slots: slots[number].as_strided(shape, strides)
            return lambda slots: _view(slots[number], offset, *layout)
        if type(value) is int and value >= IN_SLOT:
            slot = self._slots[(value - IN_SLOT) >> OFFSET_BITS]
            slot.is_tensor, number, offset = True, slot.number, value - slot.address
            return lambda slots: slots[number].data_ptr() + offset
        if isinstance(value, Tensor):
            raise TypeError("A pass may use only its own arguments, and what `plan.fixed` gives it.")
        if not isinstance(value, tuple | list):
            return None
        late = [(i, fetch) for i, fetch in enumerate(map(self._fetch, value)) if fetch is not None]
        if not late:
            return None
        kind: Any = type(value)
        template = list(value)
        make = kind if kind in (tuple, list) else functools.partial(tuple.__new__, kind)
        for i, _ in late:
            template[i] = None

        def fetch_all(slots: list[Any]) -> Any:
            filled = template.copy()
            for i, fetch in late:
                filled[i] = fetch(slots)
            return make(filled)

        return fetch_all

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._follow_stream()
        if (fetch := self._fetch(arguments)) is None:
            self.steps.append((function, arguments, ()))
        else:
            self.steps.append((lambda slots: function(*fetch(slots)), None, ()))

    def produce(self, results: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """A buffer that is among the results twice, or is not new, is left as it is."""
        self._follow_stream()
        fetch, places = self._fetch(arguments) or (lambda _: arguments), []
        for i, buffer in enumerate(_leaves(results)):
            if type(buffer) is Buffer and self._is_unwritten(slot := self._slots[buffer.memory.slot]):
                slot.allocated, slot.is_tensor = False, True
                places.append((i, slot.number, (buffer.shape, buffer.strides, buffer.dtype)))
                slot.shape, slot.strides, slot.dtype = places[-1][2]

        flat = isinstance(results, tuple | list) and not any(isinstance(each, tuple | list) for each in results)

        def fill(slots: list[Any]) -> None:
            made = function(*fetch(slots))
            made = made if flat else list(_leaves(made))
            for i, number, layout in places:
                slots[number] = _conformed(made[i], *layout)

        self.steps.append((fill, None, ()))
        self.steps += [(itemgetter(number), None, [(number, 0)]) for _, number, _ in places]
        return results

    def _is_unwritten(self, slot: _Slot) -> bool:
        for step in reversed(self.steps):
            if step is slot:
                return slot.allocated
            if type(step) not in (_Slot, int):
                break
        return False

    def copy(self, target: Buffer, source: Buffer) -> None:
        alike = target.shape == source.shape and target.dtype == source.dtype and target.device == source.device
        if not (alike and target.is_contiguous() and source.is_contiguous()):
            self.call(Tensor.copy_, (target, source))
        elif nbytes := target.nbytes:
            stream = native.stream(self._index) if self._index >= 0 else (-1, 0)
            native.kernels.copy_bytes(target.address, source.address, nbytes, stream)

    def _result(self, buffer: Buffer | None) -> int:
        """Its slot. An allocation that nothing has seen as a tensor is made in the shape of the result."""
        if buffer is None:
            return -1
        assert buffer.memory.tensor is None, "a result would outlive the lease on its memory"
        slot = self._slots[buffer.memory.slot]
        whole = buffer.address == slot.address and buffer.nbytes == prod(slot.shape) * slot.dtype.itemsize
        if slot.allocated and not slot.is_tensor and whole and buffer.is_contiguous():
            slot.shape, slot.strides, slot.dtype = buffer.shape, buffer.strides, buffer.dtype
        fetch, number = self._fetch(buffer), len(self._slots)
        if slot.holds(buffer):
            return slot.number
        self._slots.append(None)
        self.steps.append((fetch, None, [(number, 0)]))
        return number

    def finish(self, results: tuple[Buffer | None, ...]) -> Plan:
        self._follow_stream()
        numbers, empty = [self._result(buffer) for buffer in results], allocator(self.device)
        steps: list[Any] = [None]
        shared, total = [(len(self._slots), 0)], 0
        for step in self.steps:
            if type(step) is int:
                if (slot := self._slots[step]) is not None:
                    steps.append(step)
            elif type(slot := step) is not _Slot:
                steps.append(step)
            elif slot.allocated:
                nbytes = prod(slot.shape) * slot.dtype.itemsize
                if slot.is_tensor or not 0 < nbytes <= SMALL_BYTES:
                    steps.append((empty, (slot.shape, slot.strides, slot.dtype), [(slot.number, 0)]))
                else:
                    shared.append((slot.number, total))
                    total += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
                    self._slots[slot.number] = None
        steps[:1] = [(empty, ((total,), (1,), torch.uint8), shared)] if total else []
        run = native.kernels.Steps(steps, len(self._slots) + 1, numbers).run
        return Plan(tuple(self._guards.items()), _coming_home(run, self._index) if self._leaves_home else run, steps)


def _coming_home(run: Callable[[Tensors], Any], device: int) -> Callable[[Tensors], Any]:
    """Even if a step fails on another stream."""
    home = torch.cuda.current_stream(device)

    def guarded(tensors: Tensors) -> Any:
        try:
            return run(tensors)
        except BaseException:
            torch.cuda.set_stream(home)
            raise

    return guarded
