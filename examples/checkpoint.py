"""A folder that holds a job's newest saved step, with one file for each rank. It need not be shared between machines.

A save has two phases. Every rank writes `step-N.rank-R.pt.partial`, and only when all have done so does any drop the
suffix and delete its older file. So one name without the suffix proves that every rank wrote that step in full: a
rank that then lacks it has lost it, and a folder with nothing but partial files never held a checkpoint.
"""

import copy
import errno
import fcntl
import hashlib
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

VERSION = 1
NAME = re.compile(r"step-([0-9]{8,})\.rank-([0-9]+)\.pt(\.partial)?")
DIGEST_LENGTH = 64  # SHA-256, in hexadecimal

Upgrade = Callable[[dict[str, Any]], None]  # changes a file's contents in place


class JobError(ValueError):
    """Raised on every rank at once."""


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Entry(NamedTuple):
    path: Path
    step: int
    rank: int
    partial: bool


class Checkpoint:
    """Every rank makes the same calls, and all of them raise JobError if one fails.

    `options` are whatever changes the result: a checkpoint that was saved with others is refused. Once the folder is
    open, `losses` has the loss of each saved step, and is empty for a new job. `upgrade` is the first to see a
    saved step.
    """

    def __init__(self, folder: Path, options: dict[str, Any], upgrade: Upgrade | None = None) -> None:
        self.folder, self.rank = folder, dist.get_rank()
        self.options = {**options, "ranks": dist.get_world_size()}
        self.losses: list[float] = []
        self._saved: dict[str, Any] = {}
        with ExitStack() as held:  # so that a refused start lets go of the folder
            with together(f"{folder} cannot hold checkpoints"):
                make_folder(folder)
                held.enter_context(lock(folder, self.rank))
                newest = max((entry.step for entry in self._entries() if not entry.partial), default=0)
            if step := max(from_every_rank(newest)):
                with together(f"step {step} cannot be read from {folder}"):
                    self._saved = self._read(step, upgrade)
                self.losses = self._saved["losses"].tolist()
            self._lock = held.pop_all()

    def close(self) -> None:
        """Lets another job have the folder before this process ends."""
        self._lock.close()

    def restore(self, parts: Mapping[str, Stateful]) -> None:
        """Loads the saved step, if there is one, into `parts` and PyTorch's generators."""
        saved, self._saved = self._saved, {}  # or the host would keep a second copy of the model
        if not saved:
            return
        with together(f"{self._path(saved['step'])} does not fit this job"):
            for name, part in parts.items():
                load(part, saved["parts"][name])
            for set_state, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), saved["generators"]):
                set_state(state)
        self._commit(saved["step"])  # the job may have died between the phases

    def save(self, parts: Mapping[str, Stateful], losses: list[float]) -> None:
        """Replaces the checkpoint with one after step `len(losses)`."""
        step, generators = len(losses), [torch.get_rng_state()]
        if torch.cuda.is_initialized():
            generators.append(torch.cuda.get_rng_state())
        contents = {
            "version": VERSION,
            "step": step,
            "rank": self.rank,
            "options": self.options,
            "losses": torch.tensor(losses, dtype=torch.float64),
            "parts": {name: local(part.state_dict()) for name, part in parts.items()},
            "generators": generators,
        }
        partial = self._path(step, partial=True)
        try:
            with together(f"{partial} cannot be written"):
                write(partial, contents)
        except JobError as error:  # every rank knows of it, so none will commit
            with suppress(OSError):
                partial.unlink()
            kept = f"The checkpoint of step {len(self.losses)} is whole." if self.losses else "No step is saved."
            raise JobError(f"{error} {kept}") from None
        self._commit(step)
        self.losses = list(losses)

    def _path(self, step: int, partial: bool = False) -> Path:
        return self.folder / f"step-{step:08}.rank-{self.rank}.pt{'.partial' if partial else ''}"

    def _entries(self) -> list[Entry]:
        found = filter(None, map(NAME.fullmatch, os.listdir(self.folder)))
        return [Entry(self.folder / name[0], int(name[1]), int(name[2]), bool(name[3])) for name in found]

    def _read(self, step: int, upgrade: Upgrade | None) -> dict[str, Any]:
        path = next(filter(Path.exists, [self._path(step), self._path(step, partial=True)]), None)
        if path is None:
            raise ValueError(
                f"{self._path(step)} is missing, but other ranks saved step {step}. Put it back, and start the ranks "
                "on the machines that they had. To start again, give another folder."
            )
        saved = read(path)
        if (saved["step"], saved["rank"]) != (step, self.rank):
            raise ValueError(f"{path} holds step {saved['step']} of rank {saved['rank']}. Give it its own name back.")
        if upgrade:
            upgrade(saved)
        then, now = saved["options"], self.options
        if changed := [name for name in then | now if then.get(name) != now.get(name)]:
            changes = "; ".join(f"{name} was {then.get(name)} and is {now.get(name)}" for name in changed)
            raise ValueError(f"{self.folder} is another job's: {changes}. Use its options, or another folder.")
        return saved

    def _commit(self, step: int) -> None:
        with together(f"step {step} is written, but {self.folder} cannot be updated"):
            if not self._path(step).exists():
                self._path(step, partial=True).rename(self._path(step))
            sync_folder(self.folder)  # the new name must be on the disk before the old one leaves it
            for entry in self._entries():
                if entry.rank == self.rank and entry.path != self._path(step):
                    entry.path.unlink()


def local(state: Any) -> Any:
    """With this rank's shard for each DTensor, so that a file holds plain tensors alone."""
    if isinstance(state, dict):
        state = copy.copy(state)  # which keeps a state dict's metadata
        state.update({key: local(value) for key, value in state.items()})
    return state.to_local() if isinstance(state, DTensor) else state


def placed(saved: Tensor, like: Tensor | None) -> Tensor:
    """`saved` is this rank's shard of a tensor such as `like`, or all of it."""
    if not isinstance(like, DTensor):
        return saved
    if saved.shape == like.to_local().shape:
        return DTensor.from_local(saved, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return distribute_tensor(saved, like.device_mesh, like.placements, src_data_rank=None).clone()


def load(part: Stateful, state: dict[str, Any]) -> None:
    if isinstance(part, torch.nn.Module):
        parameters = dict(part.named_parameters(remove_duplicate=False))
        state.update({key: placed(value, parameters.get(key)) for key, value in state.items()})
    elif isinstance(part, torch.optim.Optimizer):
        for index, parameter in enumerate(each for group in part.param_groups for each in group["params"]):
            moments = state["state"].get(index, {})
            moments.update({key: placed(value, parameter) for key, value in moments.items() if key != "step"})
    part.load_state_dict(state)


def from_every_rank(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def together(context: str) -> Iterator[None]:
    """Waits for every rank. If some fail, all raise the first one's error, so that none is left in a collective."""
    failure = None
    try:
        yield
    except ValueError as error:
        failure = str(error)
    except (OSError, RuntimeError) as error:
        # After a failed write, torch.save raises an error of its own that hides the system's.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        failure = f"{context}: {str(getattr(cause, 'strerror', None) or cause).strip().rstrip('.')}."
    if first := next(filter(None, from_every_rank(failure)), None):
        raise JobError(first)


def write(path: Path, contents: dict[str, Any]) -> None:
    """torch.save's archive, with a digest of all the bytes before it as the archive's comment."""
    with path.open("w+b") as file:
        torch.save(contents, file)
        file.seek(-2, os.SEEK_END)  # a zip archive ends with the length of its comment
        file.write(DIGEST_LENGTH.to_bytes(2, "little"))
        file.write(checksum(file, file.tell()))
        file.flush()
        os.fsync(file.fileno())
    sync_folder(path.parent)


def read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        # torch.load checks no CRC, so it would take a flipped bit for a weight.
        if checksum(file, path.stat().st_size - DIGEST_LENGTH) != file.read():
            raise ValueError(f"{path} is damaged: its checksum is wrong. Put a copy back, or give another folder.")
        file.seek(0)
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(f"{path} holds more than tensors and plain values, so it is not loaded.") from None
    version = contents.get("version") if isinstance(contents, dict) else None
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, not {VERSION}. Use the release that wrote it.")
    return contents


def checksum(file: BinaryIO, count: int) -> bytes:
    """Of the first `count` bytes. The file is left just after them."""
    total = hashlib.sha256()
    file.seek(0)
    while count > 0 and (chunk := file.read(min(count, 1 << 20))):
        count -= len(chunk)
        total.update(chunk)
    return total.hexdigest().encode()


def make_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give a folder for the checkpoints.")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock(folder: Path, rank: int) -> BinaryIO:
    """Each rank locks its own byte, until the file is closed or the process ends in any way."""
    file = (folder / "checkpoint.lock").open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # other errors mean a file system without locks
            file.close()
            raise ValueError(
                f"{folder} is in use by another job. Stop it first: ranks can outlive a launcher that was killed."
            ) from None
    return file
