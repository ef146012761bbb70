"""Reads a checkpoint's values, checks them, and runs no code from the files."""

import io
import itertools
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distfp8.serialization.folder import Chunk, Entry, read_metadata
from distfp8.serialization.pieces import Held, checksum, within

_CAUSES = "The file is damaged, or a torch.distributed.checkpoint.save over this folder was interrupted."


def decoded(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _is_intact(data: bytes) -> bool:
    """torch.save's archive has a CRC of each record, or 0 if that was turned off. torch.load ignores them."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return not any(record.CRC for record in archive.infolist()) or archive.testzip() is None
    except Exception:  # a damaged archive can raise anything
        return False


class Reader:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        found = read_metadata(self.folder)
        self.entries, self.digest = dict(found.entries), found.digest
        self._checked: set[tuple[Chunk, int]] = set()  # with the time of its file's last change

    def under(self, *path: str) -> dict[str, Entry]:
        return {key: entry for key, entry in self.entries.items() if entry.path[: len(path)] == path}

    def prefer(self, rank: str) -> None:
        """Where that rank saved values of its own under a key, read those."""
        for entry in self.under("distfp8", "own", rank).values():
            if (key := str(entry.path[-1])) in self.entries:
                self.entries[key] = entry._replace(path=self.entries[key].path)

    def _load(self, key: str, chunk: Chunk) -> Any:
        path, entry = self.folder / chunk.file, self.entries[key]
        if not path.is_file():
            raise ValueError(f"{path} is missing, so the checkpoint is incomplete. It held {key}.")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if chunk.offset + chunk.length > status.st_size:
                raise ValueError(f"{path} has been cut short: it ends before {key} does. {_CAUSES}")
            file.seek(chunk.offset)
            data = file.read(chunk.length)
        if (chunk, status.st_mtime_ns) in self._checked:
            return decoded(data)
        mismatch = ValueError(f"{key} in {path} does not match its checksum. {_CAUSES}")
        if not _is_intact(data) or (entry.shape is None and chunk.checksum not in (None, zlib.crc32(data))):
            raise mismatch
        try:
            value = decoded(data)
        except Exception as error:
            raise ValueError(
                f"{key} in {path} is damaged, or holds more than tensors and plain values. None of its code was run."
            ) from error
        if entry.shape is not None:
            fits = isinstance(value, Tensor) and value.shape == chunk.shape
            if not fits or (chunk.checksum is not None and chunk.checksum != checksum(value)):
                raise mismatch
        self._checked.add((chunk, status.st_mtime_ns))
        return value

    def check(self, key: str, shape: tuple[int, ...] | None) -> None:
        saved = self.entries[key].shape
        if saved != shape:
            sides = ["is no tensor" if each is None else f"has shape {list(each)}" for each in (saved, shape)]
            raise ValueError(f"{key} {sides[0]} in {self.folder}, but over all ranks of this job it {sides[1]}.")

    def _parts(self, key: str, held: Held) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of this rank's boxes, with its saved values. Only the chunks that overlap them are read."""
        self.check(key, held.shape)
        wanted, found = sum(box.numel() for box in held.boxes.values()), []
        for chunk in self.entries[key].chunks:
            overlaps = {corner: chunk.shared(corner, box.shape) for corner, box in held.boxes.items()}
            found += [(chunk, corner, overlap) for corner, overlap in overlaps.items() if overlap is not None]
        if wanted != sum(math.prod(b - a for a, b in zip(*overlap)) for _, _, overlap in found):
            raise ValueError(f"{self.folder} has only a part of {key}. Every rank must take part in the save.")
        for chunk, uses in itertools.groupby(found, lambda each: each[0]):
            values = self._load(key, chunk)
            for _, corner, overlap in uses:
                yield within(held.boxes[corner], corner, *overlap), within(values, chunk.corner, *overlap)

    def verify(self, key: str, held: Held) -> None:
        """Raise if `fill` would."""
        for _ in self._parts(key, held):
            pass

    def fill(self, key: str, held: Held, shift: float = 0.0) -> None:
        """Padding becomes 0."""
        if sum(box.numel() for box in held.boxes.values()) < held.local.numel():
            held.local.zero_()
        for part, values in self._parts(key, held):
            part.copy_(values.double() + shift if shift else values)

    def value(self, key: str) -> Any:
        """A tensor comes whole, on the CPU."""
        entry = self.entries[key]
        if entry.shape is None:
            return self._load(key, entry.chunks[0])
        whole = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self.fill(key, Held.of(whole))
        return whole
