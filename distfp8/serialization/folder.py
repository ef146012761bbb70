"""A checkpoint's files. Each save has names of its own, and takes effect in one rename, of its metadata.

`.metadata` is in torch.distributed.checkpoint's format. We read it ourselves: that library would run any code in it.
"""

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import pickle
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as records

from distfp8._torch import storage_info
from distfp8.module.foreign_state import Record

NAME = ".metadata"
_DIGEST_LENGTH = 64  # SHA-256, in hexadecimal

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

_LOCK = "distfp8.lock"
_OURS = re.compile(r"distfp8-[0-9a-f]{16}(-[0-9]+\.distcp|\.metadata)")
_PYTORCHS = re.compile(r"__[0-9]+_[0-9]+\.distcp")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if name in _RECORDS.get(module, ()):
            return type(name, (Record,), {})  # a new class, since a pickle can set attributes on it
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of the format and was not run")


class Chunk(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    checksum: int | None  # of a tensor's values, or of the bytes of anything else
    file: str = ""
    offset: int = 0
    length: int = 0

    def shared(self, corner: tuple[int, ...], shape: tuple[int, ...]) -> tuple[list[int], list[int]] | None:
        """Where its overlap with another box begins and ends."""
        first = list(map(max, self.corner, corner))
        end = [min(a + n, b + m) for a, n, b, m in zip(self.corner, self.shape, corner, shape)]
        return (first, end) if all(a < b for a, b in zip(first, end)) else None


class Entry(NamedTuple):
    path: tuple[str | int, ...]  # in the nested state dict
    shape: tuple[int, ...] | None  # None for a value that is not a tensor
    dtype: torch.dtype | None
    chunks: list[Chunk]


class Metadata(NamedTuple):
    entries: Mapping[str, Entry]
    replaced: list[str]  # the files of the checkpoint that was in the folder before
    digest: bytes = b""  # of the file that it was read from

    def files(self) -> set[str]:
        return {chunk.file for entry in self.entries.values() for chunk in entry.chunks}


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
        path, fields = tuple(paths.get(key, (key,))), record.state or {}
        if ".".join(map(str, path)) != key:
            raise ValueError(f"it is damaged where it names {key}")
        if "chunks" not in fields:
            entries[key] = Entry(path, None, None, [Chunk((), (), fields.get("checksum"), *places[key, ()])])
            continue
        states = [chunk.state for chunk in fields["chunks"] if all(chunk.state["sizes"])]
        boxes = [(tuple(state["offsets"]), tuple(state["sizes"]), state.get("checksum")) for state in states]
        chunks = [Chunk(*box, *places[key, box[0]]) for box in boxes]
        entries[key] = Entry(path, tuple(fields["size"]), fields["properties"].state[0], chunks)
    return entries


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def read_metadata(folder: Path) -> Metadata:
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist: no save to that folder has finished.")
    data = path.read_bytes()
    try:
        # torch.distributed.checkpoint's own saves end with the pickle.
        if not data.endswith(pickle.STOP) and _digest(data[:-_DIGEST_LENGTH]) != data[-_DIGEST_LENGTH:]:
            raise ValueError("it is damaged, and does not match its checksum")
        fields = _Unpickler(io.BytesIO(data)).load().state
        return Metadata(_entries(fields), list(fields.get("replaced", ())), _digest(data))
    except Exception as error:
        raise ValueError(f"{path} cannot be read: {error}.") from error


def _with(record: Any, **fields: Any) -> Any:
    """torch.distributed.checkpoint takes no notice of fields that it does not know."""
    vars(record).update(fields)
    return record


def encoded(metadata: Metadata) -> bytes:
    """The pickle, and then its digest."""
    described: dict[str, Any] = {}
    places = {}
    for key, (_, shape, dtype, chunks) in metadata.entries.items():
        for chunk in chunks:
            index = records.MetadataIndex(key, None if shape is None else chunk.corner)
            places[index] = storage_info(chunk.file, chunk.offset, chunk.length)
        if shape is None or dtype is None:
            described[key] = _with(records.BytesStorageMetadata(), checksum=chunks[0].checksum)
            continue
        boxes = [
            _with(records.ChunkStorageMetadata(torch.Size(each.corner), torch.Size(each.shape)), checksum=each.checksum)
            for each in chunks
        ]
        described[key] = records.TensorStorageMetadata(records.TensorProperties(dtype), torch.Size(shape), boxes)
    paths = {key: entry.path for key, entry in metadata.entries.items()}
    data = pickle.dumps(_with(records.Metadata(described, paths, places, version="1.0.0"), replaced=metadata.replaced))
    return data + _digest(data)


def part_name(token: str, rank: int) -> str:
    return f"distfp8-{token}-{rank}.distcp"


def _draft_name(token: str) -> str:
    return f"distfp8-{token}.metadata"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _write(path: Path, pieces: Iterable[bytes]) -> list[int]:
    with path.open("wb") as file:
        lengths = [file.write(piece) for piece in pieces]
        file.flush()
        os.fsync(file.fileno())
    return lengths


def write_part(folder: Path, token: str, rank: int, pieces: Iterable[bytes]) -> list[int]:
    """Returns their lengths."""
    folder.mkdir(parents=True, exist_ok=True)  # an NFS client may remember that there was none
    if not (folder / _draft_name(token)).exists():
        raise ValueError(f"{folder} is not the folder that the first rank saves to. Give one that all ranks share.")
    return _write(folder / part_name(token, rank), pieces)


def _locked(folder: Path) -> BinaryIO:
    """Until the file is closed, or the process ends in any way."""
    file = (folder / _LOCK).open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # other errors mean a file system without locks
            file.close()
            raise ValueError(f"Another job is saving to {folder}. Stop it, or save to another folder.") from None
    return file


class Transaction:
    """The first rank's hold on the folder, from before any rank writes until `close`."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file. Give a folder for the checkpoint.")
        self.folder, self.token, index = folder, secrets.token_hex(8), folder / NAME
        if index.exists() and (data := index.read_bytes()) and b"distfp8" not in data:
            raise ValueError(f"{index} is not from a checkpoint of distfp8's, and would be lost. Give another folder.")
        new = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for path in new:
            _sync(path.parent)
        self._committed = False
        self._draft, self._replaced = folder / _draft_name(self.token), set[str]()
        with contextlib.ExitStack() as held:
            held.enter_context(_locked(folder))
            with contextlib.suppress(ValueError):  # a damaged checkpoint stays until this one is whole
                old = self._current()
                self._sweep(old)
                self._replaced = set(filter(_PYTORCHS.fullmatch, old.files()))
            self._draft.touch()
            self._lock = held.pop_all()

    def _current(self) -> Metadata:
        return read_metadata(self.folder) if (self.folder / NAME).exists() else Metadata({}, [])

    def _sweep(self, current: Metadata) -> None:
        """Delete what earlier saves left. A file that stays is tried again by the next."""
        _sync(self.folder)  # the metadata's name must be on the disk before the old files leave it
        for name in sorted(set(os.listdir(self.folder)) - current.files()):
            if _OURS.fullmatch(name) or (name in current.replaced and _PYTORCHS.fullmatch(name)):
                with contextlib.suppress(OSError):
                    (self.folder / name).unlink()

    def commit(self, entries: Mapping[str, Entry]) -> None:
        """Once every rank's file is on the disk."""
        new = Metadata(entries, sorted(self._replaced))
        if lost := [name for name in sorted(new.files()) if not (self.folder / name).exists()]:
            raise ValueError(f"{self.folder / lost[0]} was deleted during the save. Is another job saving there?")
        _write(self._draft, [encoded(new)])
        _sync(self.folder)
        os.replace(self._draft, self.folder / NAME)
        self._sweep(new)
        self._committed = True
        self._lock.close()  # before the other ranks hear of it, since one of them may save next

    def close(self) -> None:
        """After a failure, give the space back. What the folder's metadata names is kept, whichever save it is from."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            if not self._committed:
                self._sweep(self._current())
