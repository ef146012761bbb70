"""The steps of a save: the ranks agree on a plan, each writes its file, and the first commits them all."""

import io
import os
import secrets
import warnings
import zlib
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.torch_version import TorchVersion

from distfp8._torch import flatten_state_dict, tree_any_only, with_metadata
from distfp8.distributed.together import BackgroundRanks, Ranks, own_rank
from distfp8.module.conventions import plain
from distfp8.module.foreign_state import refusal
from distfp8.serialization.folder import Chunk, Entry, Transaction, part_name, write_part
from distfp8.serialization.model import ModelState
from distfp8.serialization.optimizer import OptimizerState
from distfp8.serialization.pieces import Held, Pieces, checksum
from distfp8.serialization.plan import Plan, Source
from distfp8.serialization.reader import decoded

VERSION = 1
SECTIONS = ("distfp8", "model", "optimizer")

_SMALL = 1 << 16  # elements in a buffer of which each rank can afford a copy

_Offer = tuple[int, dict[str, Entry], bool]  # a rank in the job, its entries, and whether its last save succeeded

_background: list[Future[None]] = []  # this process's last asynchronous save


def sections(weights: ModelState, optimizer: Any) -> dict[str, Any]:
    ours = {"version": VERSION, "scaling": {str(own_rank()): weights.scaling()}, "conventions": weights.conventions()}
    state = {"distfp8": ours, "model": weights.entries()}
    if optimizer is not None:
        state["optimizer"] = OptimizerState(optimizer, weights).entries()
    return state


@torch.no_grad()
def sharded_state_dict(
    model: nn.Module | Sequence[nn.Module], optimizer: Optimizer | Sequence[Optimizer] | None = None
) -> dict[str, Any]:
    """For `torch.distributed.checkpoint.save` or `async_save`. `load_sharded_checkpoint` reads what they write.

    It does not communicate, and shares memory with the model and the optimizer. Entries of your own may be added.
    The save fails, before it writes, if ranks hold different weights under one name.
    """
    # Those saves write in place and compare nothing, so they need more than `sections`.
    weights, rank = ModelState(model), str(own_rank())
    state = sections(weights, optimizer)
    # The metadata has its checksum, so it tells whether a rank's files are from that save, whatever else they hold.
    state["distfp8"]["stamp"] = {rank: Held.of(torch.tensor([secrets.randbits(63)], device="cpu")).entry()}
    if dist.is_initialized() and dist.get_world_size() > 1:
        buffers, own = weights.buffers(), {}
        for name, value in weights.values.items():
            if isinstance(value, Tensor) and (value.dim() == 0 or (name in buffers and value.numel() <= _SMALL)):
                own[f"model.{name}"] = state["model"][name] = weights.held(value).local
        state["distfp8"]["own"] = {rank: own}
    return state


def finish_background() -> bool:
    """Wait for the last asynchronous save. False if it failed."""
    return not _background or _background[0].exception() is None


class _Whole(NamedTuple):
    """A value that is not taken apart, so that it comes back with its types and its keys."""

    value: Any


def _extras(extra: Any) -> dict[str, Any]:
    if not isinstance(extra, Mapping):
        raise ValueError(f"extra must be a dict, such as {{'step': 10}}, and is a {type(extra).__name__}.")
    found = {}
    for name, given in extra.items():
        if not isinstance(name, str) or name in SECTIONS:
            raise ValueError(f"extra has the key {name!r}. Its keys must be strings, and none of {SECTIONS}.")
        value = given.state_dict() if isinstance(given, Stateful) else given
        apart = isinstance(value, Tensor) or tree_any_only(Tensor, lambda t: isinstance(t, DTensor | Pieces), value)
        found[name] = value if apart else _Whole(value)
    return found


def _encoded(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _with_plain_scalars(value: Any) -> Any:
    """NumPy's scalars and torch's version are instances of classes that a load would refuse."""
    kind = type(value)
    if kind in (list, tuple, set):
        return kind(map(_with_plain_scalars, value))
    if kind in (dict, OrderedDict, Counter):
        return with_metadata(kind(dict(map(_with_plain_scalars, value.items()))), value)
    return str(value) if kind is TorchVersion else plain(value) if kind.__module__ == "numpy" else value


def _loadable(key: str, value: Any) -> bytes:
    try:
        decoded(data := _encoded(_with_plain_scalars(value)))
    except Exception as error:
        raise ValueError(
            f"{key} holds more than tensors and plain values, so it would not load: {refusal(error)}. "
            "Convert it, as with tolist() or vars()."
        ) from None
    return data


def _on_host(box: Tensor) -> Tensor:
    """torch.save would write all of a view's storage."""
    return box.to("cpu", copy=True, memory_format=torch.contiguous_format)


class _Order(NamedTuple):
    token: str
    sources: list[Source]
    may_leave: bool  # whether the last asynchronous save succeeded on every rank


class _Save:
    folder: Path
    transaction: Transaction | None = None

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.values: dict[Source, Tensor | bytes] = {}
        self.failure: Exception | None = None

    def offer(self, folder: str | os.PathLike[str], model: Any, optimizer: Any, extra: Any) -> _Offer:
        succeeded = finish_background()
        self.folder = Path(folder).absolute()  # the working directory may change before the files are written
        state = sections(ModelState(model), optimizer) | _extras({} if extra is None else extra)
        values, paths = flatten_state_dict(state)
        entries = {key: self._entry(key, paths[key], value) for key, value in values.items()}
        return self.ranks.name, entries, succeeded

    def _entry(self, key: str, path: tuple[str | int, ...], value: Any) -> Entry:
        if not isinstance(value, Tensor):
            self.values[key, ()] = data = _loadable(key, value.value if isinstance(value, _Whole) else value)
            return Entry(path, None, None, [Chunk((), (), zlib.crc32(data))])
        boxes = value.boxes if isinstance(value, Pieces) else Held.of(value).boxes
        self.values.update(((key, corner), box) for corner, box in boxes.items())
        chunks = [Chunk(corner, tuple(box.shape), checksum(box)) for corner, box in boxes.items()]
        return Entry(path, tuple(value.shape), value.dtype, chunks)

    def begin(self, reports: list[_Offer]) -> list[_Order]:
        self.plan = Plan({rank: entries for rank, entries, _ in reports})
        may_leave = all(succeeded for _, _, succeeded in reports)
        self.transaction = Transaction(self.folder)
        return [_Order(self.transaction.token, sources, may_leave) for sources in self.plan.sources()]

    def stage(self, order: _Order) -> None:
        """Only what this rank writes is copied. The others hear of a failure as they would of one in the write."""
        values, self.values = self.values, {}
        try:
            for source in order.sources:
                value = values[source]
                self.values[source] = _on_host(value) if isinstance(value, Tensor) else value
        except Exception as error:
            self.failure = error

    def _write(self, order: _Order, staged: bool) -> list[int]:
        if self.failure is not None:
            raise self.failure
        values = (self.values.pop(source) for source in order.sources)
        pieces = (each if isinstance(each, bytes) else _encoded(each if staged else _on_host(each)) for each in values)
        return write_part(self.folder, order.token, self.ranks.rank, pieces)

    def _commit(self, lengths: list[list[int]]) -> list[None]:
        assert self.transaction is not None
        files = [part_name(self.transaction.token, rank) for rank in range(len(lengths))]
        self.transaction.commit(self.plan.placed(files, lengths))
        return [None] * len(lengths)

    def finish(self, ranks: Ranks, order: _Order, staged: bool) -> None:
        try:
            ranks.run(lambda: self._write(order, staged), self._commit)
        finally:
            self.close()

    def close(self) -> None:
        self.values.clear()  # an error's traceback keeps this object
        if self.transaction is not None:
            self.transaction.close()


def _tell(saving: Future[None]) -> None:
    if (error := saving.exception()) is not None:
        warnings.warn(f"An asynchronous save failed, so the next one will be synchronous: {error}", stacklevel=1)


@torch.no_grad()
def save_sharded_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    extra: Mapping[str, Any] | None = None,
    *,
    asynchronous: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> Future[None]:
    """Save the model, the optimizer and `extra`, a dict of tensors and plain values, for `load_sharded_checkpoint`.

    Collective over `process_group`, by default all ranks. A checkpoint in the folder stays whole until the new one
    is, however the save ends. With `asynchronous`, the call returns once the state is copied to the host, and the
    result's `result()` waits for the files.
    """
    ranks = Ranks(process_group, "save the checkpoint")
    job = _Save(ranks)
    try:
        order = ranks.run(lambda: job.offer(folder, model, optimizer, extra), job.begin)
        # A script that never asks for a result must not train on while every save fails.
        if asynchronous and order.may_leave:
            job.stage(order)
            writer = ThreadPoolExecutor(1, "distfp8-save")  # Python waits for its thread before it exits
            saving = writer.submit(job.finish, BackgroundRanks(ranks, order.token), order, True)
            writer.shutdown(wait=False)
            saving.add_done_callback(_tell)
            _background[:] = [saving]
            return saving
    except BaseException:
        job.close()
        raise
    job.finish(ranks, order, False)
    _background.clear()
    done = Future[None]()
    done.set_result(None)
    return done
