"""Checkpoints in torch.distributed.checkpoint's format, which load under any layout.

The work is imported on first use, since torch.distributed.checkpoint is slow to import.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer


def sharded_state_dict(
    model: nn.Module | Sequence[nn.Module], optimizer: Optimizer | Sequence[Optimizer] | None = None
) -> dict[str, Any]:
    """For `torch.distributed.checkpoint.save` or `async_save`. `load_sharded_checkpoint` reads what they write.

    It does not communicate, and shares memory with the model and the optimizer. Entries of your own may be added.
    Pipeline stages must give different parameters different names.
    """
    from distfp8.integrations.sharded.job import collect

    return collect(model, optimizer)


def load_sharded_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    strict: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> dict[str, Any]:
    """Load what was saved from `sharded_state_dict` under any layout, and return the entries that were added to it.

    Collective over `process_group`, by default all ranks. No code in the files runs. A key that the checkpoint
    lacks, or that no rank takes, is an error, or with `strict=False` a warning.
    """
    from distfp8.integrations.sharded.job import restore

    return restore(folder, model, optimizer, strict, process_group)
