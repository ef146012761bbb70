"""A checkpoint's files. Each save has names of its own, and takes effect in one rename, of its metadata."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from distfp8.serialization import metadata
from distfp8.serialization.metadata import Entry, Metadata

_LOCK = "distfp8.lock"
_OURS = re.compile(r"distfp8-[0-9a-f]{16}(-[0-9]+\.distcp|\.metadata)")
_PYTORCHS = re.compile(r"__[0-9]+_[0-9]+\.distcp")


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
        self.folder, self.token, index = folder, secrets.token_hex(8), folder / metadata.NAME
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
        return metadata.read(self.folder) if (self.folder / metadata.NAME).exists() else Metadata({}, [])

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
        _write(self._draft, [metadata.encoded(new)])
        _sync(self.folder)
        os.replace(self._draft, self.folder / metadata.NAME)
        self._sweep(new)
        self._committed = True
        self._lock.close()  # before the other ranks hear of it, since one of them may save next

    def close(self) -> None:
        """After a failure, give the space back. What the folder's metadata names is kept, whichever save it is from."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            if not self._committed:
                self._sweep(self._current())
