"""Reads a folder that torch.distributed.checkpoint wrote. That library's own reader runs any code in the files."""

import io
import itertools
import math
import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.integrations.sharded.pieces import Held, within

_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


class _Record:
    """Stands in for each class and function that the metadata names, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if name in _RECORDS.get(module, ()):
            return type(name, (_Record,), {})  # a new class, since a pickle can set attributes on it
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of the format and was not run")


class _Chunk(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    file: str
    offset: int
    length: int

    def shared(self, corner: tuple[int, ...], shape: tuple[int, ...]) -> tuple[list[int], list[int]] | None:
        """Where its overlap with another box begins and ends."""
        first = list(map(max, self.corner, corner))
        end = [min(a + n, b + m) for a, n, b, m in zip(self.corner, self.shape, corner, shape)]
        return (first, end) if all(a < b for a, b in zip(first, end)) else None


class Entry(NamedTuple):
    path: tuple[str | int, ...]  # in the nested state dict
    shape: tuple[int, ...] | None  # None for a value that is not a tensor
    dtype: torch.dtype | None
    chunks: list[_Chunk]


def _entries(metadata: dict[str, Any]) -> dict[str, Entry]:
    places = {}
    for index, info in metadata["storage_data"].items():
        file = info.state["relative_path"]
        if Path(file).name != file:
            raise ValueError(f"it points to {file!r}, which is not in the folder")
        if info.state.get("transform_descriptors"):
            raise ValueError(f"it was written through the extensions {info.state['transform_descriptors']}")
        place = (file, int(info.state["offset"]), int(info.state["length"]))
        places[index.state["fqn"], tuple(index.state.get("offset") or ())] = place
    entries, paths = {}, metadata["planner_data"] or {}
    for key, record in metadata["state_dict_metadata"].items():
        path, fields = tuple(paths.get(key, (key,))), getattr(record, "state", None)
        if not fields:
            entries[key] = Entry(path, None, None, [_Chunk((), (), *places[key, ()])])
            continue
        boxes = [(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])) for chunk in fields["chunks"]]
        chunks = [_Chunk(corner, shape, *places[key, corner]) for corner, shape in boxes if all(shape)]
        entries[key] = Entry(path, tuple(fields["size"]), fields["properties"].state[0], chunks)
    return entries


class Reader:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        index = self.folder / ".metadata"
        if not index.is_file():
            raise FileNotFoundError(f"{index} does not exist: no save to that folder has finished.")
        data = index.read_bytes()
        try:
            self.entries = _entries(_Unpickler(io.BytesIO(data)).load().state)
        except Exception as error:
            raise ValueError(f"{index} cannot be read: {error}.") from error

    def under(self, *path: str) -> dict[str, Entry]:
        return {key: entry for key, entry in self.entries.items() if entry.path[: len(path)] == path}

    def _load(self, key: str, chunk: _Chunk) -> Any:
        path = self.folder / chunk.file
        if chunk.offset + chunk.length > path.stat().st_size:
            raise ValueError(f"{path} has been cut short: it ends before {key} does.")
        with path.open("rb") as file:
            file.seek(chunk.offset)
            data = io.BytesIO(file.read(chunk.length))
        try:
            return torch.load(data, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(
                f"{key} in {path} is damaged, or holds more than tensors and plain values. None of its code was run."
            ) from error

    def check(self, key: str, shape: tuple[int, ...] | None) -> None:
        saved = self.entries[key].shape
        if saved != shape:
            sides = ["is no tensor" if each is None else f"has shape {list(each)}" for each in (saved, shape)]
            raise ValueError(f"{key} {sides[0]} in {self.folder}, but over all ranks of this job it {sides[1]}.")

    def fill(self, key: str, held: Held) -> None:
        """Read only the chunks that overlap this rank's boxes. Padding becomes 0."""
        self.check(key, held.shape)
        wanted, found = sum(box.numel() for box in held.boxes.values()), []
        for chunk in self.entries[key].chunks:
            overlaps = {corner: chunk.shared(corner, box.shape) for corner, box in held.boxes.items()}
            found += [(chunk, corner, overlap) for corner, overlap in overlaps.items() if overlap is not None]
        if wanted != sum(math.prod(b - a for a, b in zip(*overlap)) for _, _, overlap in found):
            raise ValueError(f"{self.folder} has only a part of {key}. Every rank must take part in the save.")
        if wanted < held.local.numel():
            held.local.zero_()
        for chunk, uses in itertools.groupby(found, lambda each: each[0]):
            values = self._load(key, chunk)
            if not isinstance(values, Tensor) or values.shape != chunk.shape:
                raise ValueError(f"{key} in {self.folder / chunk.file} is not what .metadata says it is.")
            for _, corner, overlap in uses:
                within(held.boxes[corner], corner, *overlap).copy_(within(values, chunk.corner, *overlap))

    def value(self, key: str) -> Any:
        """A tensor comes whole, on the CPU."""
        entry = self.entries[key]
        if entry.shape is None:
            return self._load(key, entry.chunks[0])
        whole = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self.fill(key, Held.of(whole))
        return whole
