"""A rank's parts of a whole tensor, in the form that torch.distributed.checkpoint writes.

Their checksum is taken where they are. A library's would need every replica's bytes on the host. Checkpoints store
these numbers, so the function must not change.
"""

import functools
import hashlib
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.tensor import DTensor

from distfp8._torch import disabled_torch_function, is_wrapper_subclass, local_shape_and_corner, make_wrapper_subclass
from distfp8.module.base import Sharding
from distfp8.module.sharded_layer import claimed

_WORDS = 1 << 18  # in a block
_STRIDE = 0x2545F4914F6CDD1D  # odd, so that no block's share is ever lost

_aten = torch.ops.aten

Boxes = dict[tuple[int, ...], Tensor]  # views, by the place of their first element in the whole

_DROPPED = (
    "differs between ranks that hold it under the same name, as pipeline stages with equal names or replicas that have "
    "drifted apart do, and torch.distributed.checkpoint would keep only one of them. Nothing was written. Call "
    "distfp8.save_sharded_checkpoint, which keeps every rank's."
)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    random = bytearray(hashlib.shake_128(b"distfp8").digest(8 * _WORDS))
    return (torch.frombuffer(random, dtype=torch.int64) | 1).to(device)


def checksum(tensor: Tensor) -> int:
    """A multilinear hash modulo 2^64 of the bytes in row-major order, as 32-bit words. Any change to one word shows."""
    data = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    multipliers, total = _multipliers(data.device), data.new_zeros((), dtype=torch.int64)
    for block in data.split(4 * _WORDS) if len(data) else ():
        if len(block) % 4 or block.storage_offset() % 4:
            block = torch.cat([block, block.new_zeros(-len(block) % 4)])
        words = block.view(torch.int32)
        total = total * _STRIDE + (words * multipliers[: len(words)]).sum()
    return int(total)


class Held(NamedTuple):
    shape: tuple[int, ...]  # of the whole
    local: Tensor  # all that this rank holds, with any padding
    boxes: Boxes

    @staticmethod
    def of(tensor: Tensor, shardings: Sequence[Sharding] | None = None) -> "Held":
        """A DTensor may split further what a layer has sharded, or may itself describe the layer's sharding."""
        local, corner = tensor.detach(), [0] * tensor.dim()
        if isinstance(local, DTensor):
            if any(placement.is_partial() for placement in local.placements):
                raise ValueError(f"A DTensor with placements {local.placements} is an unfinished sum. Redistribute it.")
            corner = list(local_shape_and_corner(local.shape, local.device_mesh, local.placements)[1])
            local = local.to_local()
        local = _plain(local)
        held = Held(tuple(tensor.shape), local, {tuple(corner): local} if local.numel() else {})
        return functools.reduce(Held._in_whole, shardings or (), held)

    def _in_whole(self, sharding: Sharding) -> "Held":
        """Where it lies, if what it took for the whole is a rank's part."""
        dim, boxes = sharding.dim, {}
        if self.shape[dim] * sharding.ranks != sum(sharding.sections):
            return self
        for (corner, box), (start, in_whole, length) in itertools.product(self.boxes.items(), sharding.spans()):
            first, end = max(start, corner[dim]), min(start + length, corner[dim] + box.shape[dim])
            if first < end:
                place = (*corner[:dim], in_whole + first - start, *corner[dim + 1 :])
                boxes[place] = box.narrow(dim, first - corner[dim], end - first)
        return Held((*self.shape[:dim], sharding.length, *self.shape[dim + 1 :]), self.local, boxes)

    def entry(self) -> Tensor:
        """For a state dict. A plain tensor there is taken to be the same on every rank."""
        if not all(self.shape):
            return self.local.new_empty(self.shape)
        return Pieces(self.shape, self.local.dtype, self.boxes) if self.shape else self.local


def _plain(tensor: Any) -> Tensor:
    """The values under a subclass, such as one that carries FSDP2's hooks. A file must not name the class."""
    form = tensor.shape, tensor.dtype
    if is_wrapper_subclass(tensor):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        alike = [each for each in inner if (each.shape, each.dtype) == form]
        if len(alike) != 1:
            raise ValueError(f"A {type(tensor).__name__} does not hold its values as one tensor, so it cannot be cut.")
        return _plain(alike[0].detach())
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def within(box: Tensor, corner: Sequence[int], first: Sequence[int], end: Sequence[int]) -> Tensor:
    """The part of a box at `corner` that lies from `first` to `end` in the whole."""
    return box[tuple(slice(a - at, b - at) for at, a, b in zip(corner, first, end))]


class Pieces(Tensor):
    """It has the whole's shape and no values of its own."""

    boxes: Boxes
    __torch_function__ = disabled_torch_function

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, boxes: Boxes) -> "Pieces":
        device = next((box.device for box in boxes.values()), torch.device("cpu"))
        self = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.boxes = boxes
        return self

    def _outline(self) -> tuple[object, ...]:
        """All but the values and the device."""
        return self.shape, self.dtype, [(corner, box.shape) for corner, box in self.boxes.items()]

    def __repr__(self) -> str:  # type: ignore[override]
        boxes = ", ".join(f"{list(box.shape)} at {list(corner)}" for corner, box in self.boxes.items())
        return f"Pieces({list(self.shape)}, {self.dtype}: {boxes})"

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        items = []
        for corner, box in self.boxes.items():
            total = checksum(box)
            contents = total ^ zlib.crc32(repr((self.shape, self.dtype, box.shape)).encode())
            items.append(item := claimed(fqn, self, corner, box.shape, contents, _DROPPED))
            vars(item.tensor_data.chunk)["checksum"] = total  # which ties the folder's metadata to these very values
        return items

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self.boxes[tuple(index.offset or ())]

    def __create_chunk_list__(self) -> NoReturn:
        raise RuntimeError(
            "Load with distfp8.load_sharded_checkpoint(folder, model, optimizer). torch.distributed.checkpoint.load "
            "would skip the moments and scales that a fresh job lacks, and runs any code in the files."
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Pieces":  # type: ignore[override]
        """The operations by which `async_save`'s stagers make their copy on the host."""
        self, kwargs = args[0], kwargs or {}
        if func is _aten.new_empty.default and tuple(args[1]) == self.shape:  # the stager then copies `boxes` itself
            return Pieces(self.shape, self.dtype, {})
        if func is _aten.zeros_like.default:
            return Pieces(self.shape, self.dtype, {corner: func(box, **kwargs) for corner, box in self.boxes.items()})
        if func is _aten.copy_.default and all(isinstance(each, Pieces) for each in args[:2]):
            if self._outline() != args[1]._outline():
                raise ValueError(f"{self} cannot take {args[1]}. Make a new stager when the layout changes.")
            for corner, box in self.boxes.items():
                func(box, args[1].boxes[corner], *args[2:], **kwargs)
            return self
        raise RuntimeError(
            f"The entries of sharded_state_dict serve torch.distributed.checkpoint's saves alone, and not {func}."
        )
