"""The sections of a whole job's checkpoint."""

import secrets
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from distfp8.distributed.together import own_rank
from distfp8.serialization.model import ModelState
from distfp8.serialization.optimizer import OptimizerState
from distfp8.serialization.pieces import Held
from distfp8.serialization.scales import packed

VERSION = 1
SECTIONS = ("distfp8", "model", "optimizer")

_SMALL = 1 << 16  # elements in a buffer of which each rank can afford a copy


@torch.no_grad()
def sections(weights: ModelState, optimizer: Any) -> dict[str, Any]:
    scaling = {str(own_rank()): packed(weights.layout(), weights.scales)}
    ours = {"version": VERSION, "scaling": scaling, "conventions": weights.conventions()}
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
