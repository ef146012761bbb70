"""Checkpoints in torch.distributed.checkpoint's format, which load under any layout.

The work is imported on first use, since torch.distributed.checkpoint is slow to import.
"""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer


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
    from distfp8.serialization.save import save

    return save(folder, model, optimizer, extra, asynchronous, process_group)


def sharded_state_dict(
    model: nn.Module | Sequence[nn.Module], optimizer: Optimizer | Sequence[Optimizer] | None = None
) -> dict[str, Any]:
    """For `torch.distributed.checkpoint.save` or `async_save`. `load_sharded_checkpoint` reads what they write.

    It does not communicate, and shares memory with the model and the optimizer. Entries of your own may be added.
    The save fails, before it writes, if ranks hold different weights under one name.
    """
    from distfp8.serialization.job import collect

    return collect(model, optimizer)


def load_sharded_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    strict: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> dict[str, Any]:
    """Load a checkpoint that was saved under any layout, and return its extra entries.

    Collective over `process_group`, by default all ranks. No code in the files runs. A key that the checkpoint
    lacks, or that no rank takes, is an error, or with `strict=False` a warning. A refused load changes nothing.
    """
    from distfp8.serialization.load import restore

    return restore(folder, model, optimizer, strict, process_group)
