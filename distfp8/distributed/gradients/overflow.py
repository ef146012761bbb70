"""One rank's overflow must make every rank skip the step, or their shards and their loss scales drift apart."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from distfp8._torch import foreach_mul_, foreach_norm
from distfp8.quantization.agreement import device_of
from userbuffers.workspace import Workspace


@torch.no_grad()
def share_overflow(gradients: Iterable[Tensor | None], workspaces: list[Workspace]) -> None:
    """Collective: if any rank has an Inf or a NaN, put a NaN in every gradient. The host does not wait."""
    if not workspaces:
        return
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        if gradient is not None and gradient.numel() and gradient.layout == torch.strided:
            kinds[gradient.device, gradient.dtype].append(gradient)
    found = torch.zeros((), device=device_of(workspaces[0]))
    for alike in kinds.values():
        found += (torch.stack(foreach_norm(alike, torch.inf)) * 0).sum().to(found)  # NaN, or else 0
    for workspace in workspaces:
        workspace.sum_(found)
    for (device, dtype), alike in kinds.items():
        foreach_mul_([each.as_strided((1,), (1,)) for each in alike], (found + 1).to(device, dtype))
