"""The number of tokens in one optimizer step."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from distfp8.distributed.gradients.counts import counted_over, marked
from distfp8.distributed.gradients.groups import workspaces_of


def global_token_count(
    targets: Tensor | Iterable[Tensor], mesh: DeviceMesh | None = None, ignore_idx: int = -100
) -> Tensor:
    """How many targets are not `ignore_idx`, over this rank's microbatches and the "dp" and "cp" ranks of `mesh`.

    Collective. Tensor-parallel ranks hold the same targets. The result is on the mesh's device, and is not waited for.
    A loss that is divided by it is a share of the mean, and has the same gradient under DDP and FSDP2.
    """
    parts = [targets] if isinstance(targets, Tensor) else list(targets)
    if strays := [type(part).__name__ for part in parts if not isinstance(part, Tensor)]:
        raise ValueError(f"targets holds a {strays[0]}. Pass a tensor of targets, or one for each microbatch.")
    counts = [(part != ignore_idx).sum() for part in parts] or [torch.zeros((), dtype=torch.int64)]
    count = torch.stack(counts).sum()
    if mesh is None:
        return count
    count = count.to(mesh.device_type, non_blocking=count.is_cpu)
    for name, workspace in workspaces_of(mesh).items():
        if name not in ("tp", "pp"):
            workspace.agree("a call of global_token_count")
            workspace.sum_(count)
    return marked(count, counted_over(mesh))
